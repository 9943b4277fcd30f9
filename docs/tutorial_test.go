//go:build !rxe && linux

package docs_test

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var fencedBlock = regexp.MustCompile("(?ms)^```(\\w+)\n(.*?)^```$")

// reader follows the tutorial in a folder of its own.
type reader struct {
	t   *testing.T
	ctx context.Context
	dir string
	env []string
}

// The test does what each block of the tutorial says, in order. It departs from the page in two ways:
// the module comes from this checkout, and step 4 uses the device under test and its address.
func TestTutorial(t *testing.T) {
	page, err := os.ReadFile("tutorial.md")
	require.NoError(t, err)
	onSoft, onNIC, found := strings.Cut(string(page), "## 4. Run it on a NIC")
	require.True(t, found)

	r := newReader(t)
	r.follow(onSoft)

	t.Run("on a NIC", func(t *testing.T) {
		dev := sidewaytest.Open(t)
		if dev.Name() == sideway.SoftDevice {
			t.Skip("this step needs a real device, as make test-model has")
		}
		r := r
		r.t = t
		r.follow(strings.NewReplacer("192.0.2.1", sidewaytest.Address(t, dev).String(), "mlx5_0", dev.Name()).Replace(onNIC))
	})

	t.Run("without the right to write", func(t *testing.T) {
		r := r
		r.t = t
		r.run("sed -i s/RemoteWrite/RemoteRead/ main.go && go build")
		server, _ := r.startServer("SIDEWAY_DEVICE=soft0 ./hello server 127.0.0.1:7471")
		out, err := r.command("SIDEWAY_DEVICE=soft0 ./hello client 127.0.0.1:7471").CombinedOutput()
		require.Error(t, err)
		require.Contains(t, string(out), "remote access error")
		require.Error(t, server.Wait())
	})
}

func newReader(t *testing.T) reader {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	moduleCache, err := exec.CommandContext(ctx, "go", "env", "GOMODCACHE").Output()
	require.NoError(t, err)
	out, err := exec.CommandContext(ctx, "go", "mod", "download").CombinedOutput()
	require.NoError(t, err, "%s", out)

	env := append(os.Environ(),
		"GOPROXY=file://"+strings.TrimSpace(string(moduleCache))+"/cache/download",
		"GOSUMDB=off",
		"SIDEWAY_SOFT_DIR="+filepath.Join(t.TempDir(), "soft"),
	)
	return reader{t: t, ctx: ctx, dir: t.TempDir(), env: env}
}

// follow saves each block of Go, runs each block of commands, and checks each pair of transcripts.
func (r reader) follow(text string) {
	var transcripts []string
	for _, block := range fencedBlock.FindAllStringSubmatch(text, -1) {
		switch language, body := block[1], block[2]; language {
		case "go":
			require.NoError(r.t, os.WriteFile(filepath.Join(r.dir, "main.go"), []byte(body), 0o600))
		case "sh":
			for line := range strings.Lines(body) {
				r.run(line)
				if strings.HasPrefix(line, "go mod init") {
					r.useThisCheckout()
				}
			}
		case "console":
			transcripts = append(transcripts, body)
		default:
			r.t.Fatalf("the test cannot follow a block of %s", language)
		}
	}
	require.Len(r.t, transcripts, 2, "a server's and a client's")
	r.checkTranscripts(transcripts[0], transcripts[1])
}

func (r reader) useThisCheckout() {
	root, err := filepath.Abs("..")
	require.NoError(r.t, err)
	cmd := r.command(`go mod edit -replace "github.com/rdma/rdma=$ROOT"`)
	cmd.Env = append(cmd.Environ(), "ROOT="+root)
	require.NoError(r.t, cmd.Run())
}

// checkTranscripts runs the command on the first line of each, and requires the output on the others.
func (r reader) checkTranscripts(ofServer, ofClient string) {
	serverCommand, serverOutput, _ := strings.Cut(strings.TrimPrefix(ofServer, "$ "), "\n")
	clientCommand, clientOutput, _ := strings.Cut(strings.TrimPrefix(ofClient, "$ "), "\n")

	server, output := r.startServer(serverCommand)
	require.Equal(r.t, clientOutput, r.run(clientCommand))
	printed, err := io.ReadAll(output)
	require.NoError(r.t, err)
	require.Equal(r.t, serverOutput, string(printed))
	require.NoError(r.t, server.Wait())
}

// startServer returns once the server has begun to print, which it does when it listens.
func (r reader) startServer(line string) (*exec.Cmd, io.Reader) {
	server := r.command("exec env " + line) // with no shell in between, the context can end it
	stdout, err := server.StdoutPipe()
	require.NoError(r.t, err)
	server.Stderr = server.Stdout
	require.NoError(r.t, server.Start())
	output := bufio.NewReader(stdout)
	_, err = output.Peek(1)
	require.NoError(r.t, err)
	return server, output
}

func (r reader) run(line string) string {
	out, err := r.command(line).CombinedOutput()
	require.NoError(r.t, err, "%s\n%s", line, out)
	return string(out)
}

func (r reader) command(line string) *exec.Cmd {
	cmd := exec.CommandContext(r.ctx, "sh", "-c", line)
	cmd.Dir = r.dir
	cmd.Env = r.env
	return cmd
}
