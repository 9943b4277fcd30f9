package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestBringUpPrintsEachStepAndBothMistakes(t *testing.T) {
	out, err := os.Create(filepath.Join(t.TempDir(), "out"))
	require.NoError(t, err)
	defer out.Close()
	defer func(stdout *os.File) { os.Stdout = stdout }(os.Stdout)
	os.Stdout = out

	require.NoError(t, run(sidewaytest.Open(t).Name()))
	printed, err := os.ReadFile(out.Name())
	require.NoError(t, err)
	steps := `RESET -> INIT: .*INIT -> RTR: .*PathMTU=(1024|4096).*RTR -> RTS: `
	if !sidewaytest.Has(t, sidewaytest.ManualConnect) {
		steps = `only through the connection manager.*to INIT .*to RTS `
	}
	require.Regexp(t, `(?s)`+steps+`.*verified +"hello, fabric".*go RESET -> INIT -> RTR -> RTS.*missing PKeyIndex`, string(printed))
}

func TestUnknownDeviceIsAnError(t *testing.T) {
	require.ErrorContains(t, run("mlx5_99"), `"mlx5_99"`)
}
