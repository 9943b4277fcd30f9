package sideway

import (
	"fmt"
	"os"
)

// credentials are the user and group that the process acts as.
type credentials struct{ uid, gid int }

func currentCredentials() credentials { return credentials{os.Geteuid(), os.Getegid()} }

func (c credentials) String() string { return fmt.Sprintf("%d:%d", c.uid, c.gid) }

// credentialsHint explains an EACCES, or returns nothing if it cannot.
//
// The kernel takes a write to a device's node only from a thread whose credentials are the very
// object that the opener had. Setuid and its like give each thread of a Go program an object of
// its own, so opening the device afterwards does not help.
func (d *Device) credentialsHint() string {
	const remedy = "start the process as its final user and group (User= in systemd, or setpriv), or call syscall.Exec after the change"
	now := currentCredentials()
	switch {
	case now != d.opener:
		return fmt.Sprintf("Setuid or Setgid changed the process from %v to %v after the device was opened, "+
			"and the kernel takes this call only from the opener; %s", d.opener, now, remedy)
	case d.quirks.PostsByWrite:
		return "the kernel takes this call only from threads that share the opener's credentials, " +
			"and after any Setuid, Setgid or Setgroups no two threads do; " + remedy
	}
	return ""
}
