package probe

import (
	"net"
	"path/filepath"
	"testing"
)

func TestUnixSocketInTempDir(t *testing.T) {
	if !inGuest() {
		t.Fatal("not under rxevm")
	}
	path := filepath.Join(t.TempDir(), "socket")
	listener, err := net.Listen("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	conn, err := net.Dial("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	conn.Close()
}
