package main

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
)

//go:embed model
var sources embed.FS

// The two files that build makes.
const (
	modelProgram   = "model"
	preloadLibrary = "preload.so"
)

var compilerFlags = []string{"-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-fno-strict-aliasing"}

// build returns the folder that holds the compiled model. It compiles once for each version of the sources.
func build() (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", errors.Wrap(err, "find a folder for the compiled model")
	}
	cache = filepath.Join(cache, "mlx5model")
	folder := filepath.Join(cache, fingerprint())
	if isBuilt(folder) {
		return folder, nil
	}

	// go test starts many of us at once, and one is enough to compile.
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	lock, err := os.Open(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", errors.Wrapf(err, "lock %s", cache)
	}
	if isBuilt(folder) {
		return folder, nil
	}
	return folder, compile(folder)
}

func isBuilt(folder string) bool {
	_, err := os.Stat(folder)
	return err == nil
}

func sourceNames(pattern string) []string {
	names, _ := fs.Glob(sources, path.Join("model", pattern)) // fails only for a bad pattern
	return names
}

func fingerprint() string {
	hash := sha256.New()
	fmt.Fprintln(hash, runtime.GOARCH, compilerFlags)
	for _, name := range sourceNames("*") {
		text, _ := sources.ReadFile(name) // embedded, so it is there
		fmt.Fprintf(hash, "%s %d\n%s", name, len(text), text)
	}
	return fmt.Sprintf("%x", hash.Sum(nil)[:8])
}

// compile works beside folder and renames the result, so that folder is whole if it exists.
func compile(folder string) error {
	work := folder + ".partial"
	if err := os.RemoveAll(work); err != nil {
		return err
	}
	if err := os.CopyFS(filepath.Join(work, "src"), sources); err != nil {
		return err
	}
	const preloadSource = "model/preload.c"
	modelSources := slices.DeleteFunc(sourceNames("*.c"), func(name string) bool { return name == preloadSource })
	for _, args := range [][]string{
		{"-o", "../" + preloadLibrary, "-shared", "-fPIC", preloadSource, "-ldl", "-pthread"},
		append([]string{"-o", "../" + modelProgram}, modelSources...),
	} {
		gcc := exec.Command("gcc", slices.Concat(compilerFlags, args)...)
		gcc.Dir = filepath.Join(work, "src")
		if output, err := gcc.CombinedOutput(); err != nil {
			return errors.Wrapf(err, "%scompile the model, which needs gcc and the headers of Linux 5.19 or later", output)
		}
	}
	return os.Rename(work, folder)
}
