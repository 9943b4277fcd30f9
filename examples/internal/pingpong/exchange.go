package pingpong

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// The client sends its address, the server answers with its own once it is ready, and the
// client says "done". Each is a C string; an address is LID:QPN:PSN:GID in hex.
const (
	addressFormat   = "%04x:%06x:%06x:%x\x00"
	addressLen      = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1
	done            = "done\x00"
	exchangeTimeout = 30 * time.Second
)

// Exchange swaps addresses with the peer over TCP, prints both, and has connect take the
// peer's. What the C tools do not send, such as the MTU, is taken to be as in local.
func (o *Options) Exchange(ctx context.Context, local sideway.QPAddress, connect func(remote sideway.QPAddress) error) error {
	if local.GIDType == gid.IB && o.GIDIndex < 0 {
		local.GID = gid.GID{} // given a GID, the C tools would route by it
	}
	separator := ","
	if local.Transport == qpstate.UD {
		separator = ":" // as ibv_ud_pingpong has it
	}
	printAddress("local address: ", local, separator)

	conn, err := o.openTCP(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(exchangeTimeout)); err != nil {
		return err
	}
	if o.isClient() {
		if err := writeAddress(conn, local); err != nil {
			return err
		}
	}
	remote, err := readAddress(conn, local)
	if err != nil {
		return err
	}
	printAddress("remote address:", remote, ",")
	if err := connect(remote); err != nil {
		return err
	}
	if o.isClient() {
		_, err = io.WriteString(conn, done)
		return err
	}
	if err := writeAddress(conn, local); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, make([]byte, len(done))); err != nil {
		return fmt.Errorf("the client did not finish the exchange; see its output: %w", err)
	}
	return nil
}

// openTCP dials the server, or waits for one client.
func (o *Options) openTCP(ctx context.Context) (net.Conn, error) {
	address := net.JoinHostPort(o.Host, strconv.Itoa(int(o.TCPPort)))
	if o.isClient() {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, fmt.Errorf("%w; start the server first", err)
		}
		return conn, nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	if o.TCPPort == 0 {
		fmt.Fprintln(os.Stderr, "listening on port", listener.Addr().(*net.TCPAddr).Port)
	}
	return listener.Accept()
}

func printAddress(label string, a sideway.QPAddress, separator string) {
	fmt.Printf("  %s LID 0x%04x, QPN 0x%06x, PSN 0x%06x%s GID %v\n", label, uint16(a.LID), a.QPNum, a.PSN, separator, netip.AddrFrom16(a.GID))
}

func writeAddress(w io.Writer, a sideway.QPAddress) error {
	_, err := fmt.Fprintf(w, addressFormat, uint16(a.LID), a.QPNum, a.PSN, a.GID[:])
	return err
}

func readAddress(r io.Reader, local sideway.QPAddress) (sideway.QPAddress, error) {
	text := make([]byte, addressLen)
	if _, err := io.ReadFull(r, text); err != nil {
		return sideway.QPAddress{}, fmt.Errorf("the peer sent no address; see its output: %w", err)
	}
	remote := local
	var rawGID []byte
	_, err := fmt.Sscanf(string(text), addressFormat, &remote.LID, &remote.QPNum, &remote.PSN, &rawGID)
	if err != nil || len(rawGID) != len(remote.GID) {
		return sideway.QPAddress{}, fmt.Errorf("the peer sent %q, which is not LID:QPN:PSN:GID; is it a pingpong?", text)
	}
	remote.GID = gid.GID(rawGID)
	if remote.GID.IsZero() && local.GIDType != gid.IB {
		return sideway.QPAddress{}, errors.New("the peer sent no GID, which RoCE needs; start it with -g and a slot of its GID table")
	}
	return remote, nil
}
