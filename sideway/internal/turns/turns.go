// Package turns keeps a burst of connections from becoming a burst of threads. A goroutine that
// makes, moves or frees a device's objects holds a thread while it is in the kernel, where it
// mostly waits for the locks of the others.
package turns

import "time"

const (
	atOnce = 2
	// longest is when a turn is over though its call is not, as one that waits for ARP or
	// registers gigabytes must not hold up the rest.
	longest = 100 * time.Millisecond
)

var taken = make(chan struct{}, atOnce)

func give() { <-taken }

// Do runs f when it is its turn. It should not be called from f.
func Do(f func() error) error {
	taken <- struct{}{}
	overtime := time.AfterFunc(longest, give)
	defer func() {
		if overtime.Stop() {
			give()
		}
	}()
	return f()
}
