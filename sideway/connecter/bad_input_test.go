package connecter_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const aBuffer = `{"addr":4096,"len":64,"rkey":7}`

func TestBadFramesGetAClearError(t *testing.T) {
	length := func(n uint64) []byte { return binary.LittleEndian.AppendUint64(nil, n) }
	for name, c := range map[string]struct {
		sent  []byte
		cause error
		words string
	}{
		"one byte too long": {length(64<<10 + 1), connecter.ErrProtocol, "65537 bytes, but the limit is 65536"},
		"endless":           {length(1<<64 - 1), connecter.ErrProtocol, "limit is 65536"},
		"another protocol":  {[]byte("GET / HTTP/1.1\r\n"), connecter.ErrProtocol, "is the peer a connecter?"},
		"nothing":           {nil, io.EOF, "the peer closed the connection"},
		"cut header":        {length(5)[:3], io.ErrUnexpectedEOF, "middle of a frame"},
		"no body":           {length(5), io.ErrUnexpectedEOF, "middle of a frame"},
		"cut body":          {framed(aBuffer)[:20], io.ErrUnexpectedEOF, "middle of a frame"},
		"empty":             {framed(""), connecter.ErrProtocol, "not a JSON object"},
		"array":             {framed("[1]"), connecter.ErrProtocol, "not a JSON object"},
		"deep":              {framed(strings.Repeat("[", 60000)), connecter.ErrProtocol, "not a JSON object"},
		"null":              {framed("null"), connecter.ErrProtocol, "none of the fields"},
		"a QP":              {framed(`{"gid":null,"lid":1,"port_num":1,"num":17}`), connecter.ErrProtocol, "a queue pair where a buffer is due"},
		"ready":             {framed(`{"ready":true}`), connecter.ErrProtocol, `"ready" where a buffer is due`},
		"no key":            {framed(`{"addr":1,"len":1}`), connecter.ErrProtocol, "rkey"},
		"negative length":   {framed(`{"addr":1,"len":-1,"rkey":1}`), connecter.ErrProtocol, "len"},
		"wraps around":      {framed(`{"addr":18446744073709551615,"len":9,"rkey":1}`), connecter.ErrProtocol, "does not fit"},
	} {
		t.Run(name, func(t *testing.T) {
			conn, raw := tcpPair(t)
			must(raw.Write(c.sent))
			if c.cause != connecter.ErrProtocol { //nolint:errorlint // the sentinel itself
				require.NoError(t, raw.(*net.TCPConn).CloseWrite())
			}
			_, err := connecter.Server(conn, calm).RecvBuffer(patient(t))
			require.ErrorIs(t, err, c.cause)
			requireWords(t, err, c.words, raw.LocalAddr().String())
		})
	}
}

func TestTheLongestFrameIsTakenAndNothingIsReadAhead(t *testing.T) {
	conn, raw := net.Pipe()
	c := connecter.Server(conn, calm)
	wait := beside(func() error {
		return errOf(raw.Write(append(framed(aBuffer+strings.Repeat(" ", 64<<10-len(aBuffer))), "mine"...)))
	})
	require.Equal(t, 64, must(c.RecvBuffer(patient(t))).Len())
	rest := make([]byte, 4)
	must(io.ReadFull(c.NetConn(), rest))
	require.Equal(t, "mine", string(rest))
	require.NoError(t, wait())
}

// fields is a queue pair's frame, taken apart. A nil value removes the field.
type fields map[string]any

// frameWith is a frame that suits e in either role, with changes.
func frameWith(e *end, changes fields) string {
	source := must(must(e.pd.Device().QueryGIDs(1)).Select())
	f := fields{
		"gid": [16]byte(source.GID), "lid": must(e.pd.Device().QueryPort(1)).LID, "port_num": 1, "num": 17, "sideway": 1, "transport": "RC", "psn": 5,
		"mtu": 1024, "gid_type": source.Type, "read_depth": 1, "qkey": 0, "peer_gid": source.GID,
	}
	maps.Copy(f, changes)
	maps.DeleteFunc(f, func(_ string, v any) bool { return v == nil })
	return string(must(json.Marshal(f)))
}

func TestAPeersValuesAreChecked(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	e, _ := newEnds(t, qpstate.RC)
	for words, changes := range map[string]fields{
		"QP number is 16777216":      {"num": 1 << 24},
		"QP number is 16777215":      {"num": 1<<24 - 1},
		"QP number is 0":             {"num": 0},
		"PSN is 16777216":            {"psn": 1 << 24},
		"MTU is 0":                   {"mtu": 0},
		"1500":                       {"mtu": 1500},
		"read_depth":                 {"read_depth": 256},
		"XRC":                        {"transport": "XRC"},
		"v3":                         {"gid_type": "v3"},
		"16 numbers":                 {"gid": []int{1, 2}},
		"is zero":                    {"gid": [16]byte{}, "gids": []fields{}, "peer_gid": nil, "sideway": nil, "transport": nil, "psn": nil, "mtu": nil, "gid_type": nil, "read_depth": nil, "qkey": nil},
		"ff02::1 is a multicast":     {"gid": "ff02::1"},
		"LID 0xc001 is a multicast":  {"lid": 0xc001},
		"lacks lid, psn":             {"lid": nil, "psn": nil},
		"lacks sideway":              {"sideway": nil},
		"version is 0":               {"sideway": 0},
		"257 GIDs":                   {"gids": slices.Repeat([]fields{{}}, 257)},
		"ff02::2, which no port can": {"gids": []fields{{"gid": "ff02::2"}}},
	} {
		t.Run(words, func(t *testing.T) {
			if words == "is zero" { // on InfiniBand the LID would do
				sidewaytest.Needs(t, sidewaytest.RoCE)
			}
			bothRoles(t, func(t *testing.T, c *connecter.Conn, raw net.Conn, listening bool) {
				writeRaw(raw, frameWith(e, changes))
				requireWords(t, e.connect(patient(t), c), words)
				requireState(t, qpstate.Reset, e)
				if listening {
					readRaw(raw)
				}
				require.Contains(t, readRaw(raw), words, "the peer is told")
			})
		})
	}
}

func TestTheListenerTakesOnlyWhatItOffered(t *testing.T) {
	e := newEnd(sidewaytest.NewDevice(t, sidewaytest.Shape{Name: "only-v2"}).Device, qpstate.RC)
	for words, changes := range map[string]fields{
		"chose fd00::99 (":                 {"peer_gid": "fd00::99"},
		"(RoCE v1), which was not offered": {"gid_type": "RoCE v1"},
		"answers in version 2":             {"sideway": 2},
	} {
		conn, raw := tcpPair(t)
		writeRaw(raw, frameWith(e, changes))
		requireWords(t, e.connect(patient(t), connecter.Server(conn, calm)), words)
	}
}

func TestALaterVersionIsAnsweredInOurs(t *testing.T) {
	e, _ := newEnds(t, qpstate.RC)
	raw, conn := tcpPair(t)
	writeRaw(raw, frameWith(e, fields{"sideway": 7, "novelty": []int{1}}))
	writeRaw(raw, `{"ready":true,"novelty":2}`)
	require.NoError(t, e.connect(patient(t), connecter.Client(conn, calm)))
	require.Contains(t, readRaw(raw), `"sideway":1,`)
	require.Equal(t, `{"ready":true}`, readRaw(raw))
}

func TestAnythingButReadyAtTheEndUndoesTheConnection(t *testing.T) {
	for last, words := range map[string]string{aBuffer: `a buffer where "ready" is due`, `{"error":"changed my mind"}`: "changed my mind"} {
		bothRoles(t, func(t *testing.T, c *connecter.Conn, raw net.Conn, _ bool) {
			e, _ := newEnds(t, qpstate.RC)
			writeRaw(raw, frameWith(e, nil))
			writeRaw(raw, last)
			requireWords(t, e.connect(patient(t), c), words)
			requireState(t, qpstate.Reset, e)
		})
	}
}

func TestAPeersReasonIsBoundedAndSafeToPrint(t *testing.T) {
	conn, raw := tcpPair(t)
	writeRaw(raw, `{"error":"a\n\u001b[2Jb\u202ec`+"\xff"+strings.Repeat("é", 9000)+`"}`)
	var told *connecter.PeerError
	require.ErrorAs(t, errOf(connecter.Server(conn, calm).RecvBuffer(patient(t))), &told)
	require.True(t, strings.HasPrefix(told.Reason, "a  [2Jb c\ufffdéé"), told.Reason)
	require.LessOrEqual(t, len(told.Reason), 1024)
	require.True(t, utf8.ValidString(told.Reason))

	server, client := connPair(t)
	server.Abort(errors.New(strings.Repeat("<", 100_000)))
	requireTold(t, errOf(client.RecvBuffer(patient(t))), "<<<...")
}

func TestTheReasonOutranksABrokenPipe(t *testing.T) {
	server, client := connPair(t)
	server.Abort(errors.New("out of memory"))
	ctx := patient(t)
	var err error
	for err == nil {
		err = client.SendBuffer(ctx, sideway.RemoteBuffer{})
	}
	requireTold(t, err, "out of memory")
}

// noDeadlines is a connection such as an SSH channel.
type noDeadlines struct{ net.Conn }

func (noDeadlines) SetDeadline(time.Time) error { return errors.ErrUnsupported }

func TestASilentOrDrippingPeerCostsABoundedTime(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	hasty := connecter.Config{Timeout: 30 * time.Millisecond}
	e, _ := newEnds(t, qpstate.RC)
	silent, _ := tcpPair(t)
	noDeadline, _ := tcpPair(t)
	dripping, raw := tcpPair(t)
	wait := beside(func() error {
		_, err := raw.Write(framed(strings.Repeat(" ", 60000))[:8])
		for ; err == nil; time.Sleep(5 * time.Millisecond) {
			_, err = raw.Write([]byte(" "))
		}
		return err
	})
	deaf, _ := net.Pipe()
	for _, conn := range []net.Conn{silent, noDeadlines{noDeadline}, dripping, deaf} {
		err := e.connect(patient(t), connecter.Server(conn, hasty))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		requireWords(t, err, "silent for 30ms", "Config.Timeout")
		requireState(t, qpstate.Reset, e)
	}
	require.Error(t, wait())
}

func TestTheContextEndsAWaitAndThePeerHearsOfIt(t *testing.T) {
	conn, raw := tcpPair(t)
	e, _ := newEnds(t, qpstate.RC)
	ctx, cancel := context.WithCancelCause(t.Context())
	wait := beside(func() error { return e.connect(ctx, connecter.Server(conn, connecter.Config{Timeout: -1})) })
	readRaw(raw)
	why := errors.New("shutting down")
	cancel(why)
	require.ErrorIs(t, wait(), context.Canceled)
	require.ErrorIs(t, e.err, why)
	require.Equal(t, `{"error":"context canceled: shutting down"}`, readRaw(raw))
}

func TestCloseEndsAWait(t *testing.T) {
	conn, raw := net.Pipe()
	c, ctx := connecter.Server(conn, calm), patient(t)
	wait := beside(func() error { return errOf(c.SwapBuffers(ctx, sideway.RemoteBuffer{})) })
	readRaw(raw)
	require.NoError(t, c.Close())
	require.ErrorIs(t, wait(), net.ErrClosed)
	require.ErrorIs(t, errOf(c.RecvBuffer(ctx)), net.ErrClosed)
}
