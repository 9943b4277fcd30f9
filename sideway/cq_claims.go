package sideway

import (
	"fmt"
	"syscall"
)

// depth is the size of a work queue. Devices grant more than was asked for.
type depth struct{ asked, granted int }

// claim is the room that one work queue needs in a CQ.
type claim struct {
	cq  *CQ
	srq *SRQ // set for the receives of an SRQ, which count once however many QPs share them
	depth
	splitReads int // the depth of a send queue whose requests may each be posted in two parts
}

// claims add up how many completions the QPs of a CQ can produce.
type claims struct {
	total      depth
	srqs       map[*SRQ]int
	splitReads int // the granted depth of the send queues that split their reads
}

// add counts a claim in, with sign 1, or out, with -1.
func (c *claims) add(cl claim, sign int) {
	if cl.srq != nil {
		if c.srqs == nil {
			c.srqs = map[*SRQ]int{}
		}
		before := c.srqs[cl.srq]
		c.srqs[cl.srq] += sign
		if before+sign == 0 {
			delete(c.srqs, cl.srq)
		} else if before > 0 {
			return
		}
	}
	c.total.asked += sign * cl.asked
	c.total.granted += sign * cl.granted
	c.splitReads += sign * cl.splitReads
}

// reserve takes room in the CQs for all the claims, or for none. A CQ must hold what
// was asked for; where the device's rounding passes its size, that is no fault of the
// caller's, and the CQ grows.
func reserve(all []claim) error {
	for _, cl := range all {
		cl.count(1)
	}
	for _, cl := range all {
		if err := cl.cq.fitClaims(); err != nil {
			release(all)
			return err
		}
	}
	return nil
}

func release(all []claim) {
	for _, cl := range all {
		cl.count(-1)
	}
}

func (cl claim) count(sign int) {
	cl.cq.mu.Lock()
	defer cl.cq.mu.Unlock()
	cl.cq.claims.add(cl, sign)
}

func (cq *CQ) fitClaims() error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	need := cq.claims.total
	if need.granted <= cq.entries {
		return cq.fitSplitReads()
	}
	size := need.asked
	if need.asked <= cq.entries {
		limit := cq.dev.attrs.Limits.MaxCQEntries
		// Growing by half keeps the cost flat as QPs are added.
		if need.granted <= limit && cq.resizeLocked(min(need.granted+need.granted/2, limit)) == nil {
			return nil
		}
		size = need.granted
	}
	return fmt.Errorf("with this QP, its CQ can get %d completions but holds only %d; give the CQ Entries(%d), "+
		"lower MaxSendWR or MaxRecvWR, or set AllowCQOverrun if you bound the requests yourself", size, cq.entries, size)
}

// fitSplitReads grows the device's queue, where it would not hold a flush of both parts of each read.
func (cq *CQ) fitSplitReads() error {
	if cq.deviceSizeFor(cq.entries) <= cq.entries+cq.hidden {
		return nil
	}
	return cq.resizeLocked(cq.entries)
}

// deviceSizeFor returns the size that the device's queue needs, for the caller to have so many entries.
func (cq *CQ) deviceSizeFor(entries int) int {
	if cq.claims.splitReads == 0 {
		return entries
	}
	return min(entries+min(cq.claims.splitReads, entries), cq.dev.attrs.Limits.MaxCQEntries)
}

var resizeHints = hints{syscall.EINVAL: "more completions than that may be waiting in it; poll them first"}
