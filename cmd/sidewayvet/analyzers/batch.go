package analyzers

import (
	"fmt"
	"slices"

	"golang.org/x/tools/go/ssa"
)

// UnpostedBatch reports requests that never reach the device.
var UnpostedBatch = newCheck(unpostedBatchName, `report a batch that gets requests and is neither posted nor handed on

Send, Write, Recv and the rest only add a request to a batch. It reaches the device with Post.
A request is reported if no path from it posts or discards the batch, and the batch never
leaves the function that made it.`, checkUnpostedBatches)

func checkUnpostedBatches(c *checker) {
	reported := map[*ssa.Call]bool{} // two batches can share a request, in different branches
	for call := range instructionsOf[*ssa.Call](c.functions...) {
		name := methodName(&call.Call, sidewayPath)
		if name != "Batch" && name != "RecvBatch" {
			continue
		}
		uses := batchUses{seen: map[ssa.Value]bool{}, creation: call}
		if !uses.collect(call) {
			continue
		}
		request := uses.firstUnposted()
		if request != nil && !reported[request] {
			reported[request] = true
			c.report(request.Pos(), fmt.Sprintf("%s only adds a request to the batch, which is never posted afterwards; call Post on it", callee(&request.Call).Name()))
		}
	}
}

// batchUses is what a function does with a batch that it has made.
type batchUses struct {
	seen     map[ssa.Value]bool
	requests []*ssa.Call
	posts    []*ssa.Call     // Post, Discard and the like
	creation ssa.Instruction // makes the batch; nil if a variable can keep an older batch past it
}

// collect gathers the uses of v, which is the batch. It reports false if the batch is handed on.
func (b *batchUses) collect(v ssa.Value) bool {
	if b.seen[v] {
		return true
	}
	b.seen[v] = true
	for _, user := range users(v) {
		switch user := user.(type) {
		case *ssa.FieldAddr:
			if !b.collect(user) {
				return false
			}
		case *ssa.Phi:
			b.creation = nil
			if !b.collect(user) {
				return false
			}
		case *ssa.BinOp: // a comparison
		case *ssa.Call:
			name := methodName(&user.Call, sidewayPath)
			switch {
			case name == "" || user.Call.Args[0] != v:
				return false
			case isRequest(user.Type()):
				b.requests = append(b.requests, user)
			case name != "Len":
				b.posts = append(b.posts, user)
			}
		default:
			return false
		}
	}
	return true
}

// firstUnposted returns the first request from which no path leads to a post of the same batch, or nil.
func (b *batchUses) firstUnposted() *ssa.Call {
	slices.SortFunc(b.requests, func(x, y *ssa.Call) int { return int(x.Pos() - y.Pos()) })
	for _, request := range b.requests {
		if !slices.ContainsFunc(b.posts, func(post *ssa.Call) bool { return reaches(request, post, b.creation) }) {
			return request
		}
	}
	return nil
}
