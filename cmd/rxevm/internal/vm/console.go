//go:build linux

package vm

import (
	"bufio"
	"io"
	"regexp"
	"strings"
)

// logLines is how much of the log is kept before a fault, and again after it.
const logLines = 200

// faultPattern matches the first line of the kernel's report of its own bug.
var faultPattern = regexp.MustCompile(`\bBUG: |\bkernel BUG at |\bOops: |general protection fault[,:]|Kernel panic - `)

// console keeps the last lines that the kernel and QEMU have printed.
type console struct {
	lines []string
	fault string // the first line that reported a fault
}

// read consumes r and copies it to echo. It calls onFault at the first fault.
func (c *console) read(r io.Reader, echo io.Writer, onFault func()) {
	reader := bufio.NewReader(r)
	for {
		text, _, err := reader.ReadLine()
		if err != nil {
			return
		}
		line := string(text)
		_, _ = io.WriteString(echo, line+"\n")
		if c.fault == "" && len(c.lines) == logLines {
			c.lines = c.lines[1:]
		}
		if len(c.lines) < 2*logLines {
			c.lines = append(c.lines, line)
		}
		if c.fault == "" && faultPattern.MatchString(line) {
			c.fault = line
			onFault()
		}
	}
}

// tail returns the kept lines, in a form that can be appended to an error message.
func (c *console) tail() string {
	if len(c.lines) == 0 {
		return ""
	}
	return "; the log ends:\n" + strings.Join(c.lines, "\n")
}
