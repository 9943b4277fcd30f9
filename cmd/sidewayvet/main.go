// Command sidewayvet reports mistakes in the use of the RDMA library that the compiler lets through.
//
// It runs alone or under go vet:
//
//	sidewayvet ./...
//	go vet -vettool="$(command -v sidewayvet)" ./...
//
// With -fix it applies the suggested fixes, and "sidewayvet help" lists the checks. Package
// [github.com/rdma/rdma/cmd/sidewayvet/analyzers] describes them, and the comment that
// marks a mistake as deliberate.
package main

import (
	"golang.org/x/tools/go/analysis/multichecker"

	"github.com/rdma/rdma/cmd/sidewayvet/analyzers"
)

func main() { multichecker.Main(analyzers.All()...) }
