//go:build !rxe && !model

package sidewaytest_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMistakesAreCaughtInAnotherModule(t *testing.T) {
	const module = "github.com/rdma/rdma"
	root, err := filepath.Abs("../..")
	require.NoError(t, err)
	sums, err := os.ReadFile(filepath.Join(root, "go.sum"))
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata")))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.sum"), sums, 0o600))
	manifest := fmt.Appendf(nil, "module example.com/mistakes\ngo 1.26.0\nrequire %s v0.0.0\nreplace %[1]s => %q\n", module, root)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.mod"), manifest, 0o600))

	binary := filepath.Join(dir, "mistakes.exe")
	build := exec.Command("go", "test", "-mod=mod", "-vet=off", "-c", "-o", binary)
	build.Dir, build.Env = dir, append(os.Environ(), "GOPROXY=off", "GOWORK=off")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)

	run := func(test string, env ...string) (string, error) {
		cmd := exec.Command(binary, "-test.run", test)
		cmd.Env = append(append(os.Environ(), sideway.DeviceEnv+"=", sidewaytest.ProfileEnv+"="), env...)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	for test, complaint := range map[string]string{
		"ReusesABufferEarly": `send with id 2 was changed before its completion was polled.*posted at\s+\S+/mistakes_test.go:\d+: \S+sendHello\s`,
		"ReadsAReceiveEarly": `received "\\x97`,
		"PollsAfterClose":    `the completion is gone`,
		"NeverPolls":         `queue is full`,
	} {
		output, err := run(test)
		require.Error(t, err, test)
		require.Regexp(t, complaint, output)
	}
	passed, err := run("IsRight")
	require.NoError(t, err, passed)
	passed, err = run("Early|AfterClose", "PLAIN=1")
	require.NoError(t, err, "without the checks, these mistakes go unseen: %s", passed)
}
