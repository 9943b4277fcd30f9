# make test runs every test; .ci/run adds the static checks. make help lists the targets.
#
# Build tags:
#   rxe   tests that need the virtual machine; !rxe marks those that need the host, or never touch rxe0
#   abi   tests that need the RDMA headers
#   qemu  rxevm's own tests, which boot machines

KERNELS ?= 6.1 6.12
# Extra flags for go test, such as TESTFLAGS='-v -run Drain'.
TESTFLAGS ?=
# Machines at once. Each has two processors, but most tests keep only one busy.
VMS ?= $(shell getconf _NPROCESSORS_ONLN)
# For make bench: a regular expression for the rows, the repeats of each (0 is the default),
# the kernel, and extra flags such as -list or -quick.
FILTER ?=
COUNT ?= 0
KERNEL ?= 6.12
BENCHFLAGS ?=

TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/sideway-tools
LINT_VERSION := v2.15.0
LINT_DIR := $(TOOLS)/golangci-lint-$(LINT_VERSION)
RXEVM := $(CURDIR)/bin/rxevm
SIDEWAYVET := $(CURDIR)/bin/sidewayvet

MODULES := $(sort $(dir $(shell find . -name '.?*' -prune -o -name testdata -prune -o -name go.mod -print)))
# No one build has both the rxe and the !rxe files.
TAG_SETS := abi,qemu rxe
CROSS_TARGETS := linux/amd64 linux/arm64 darwin/arm64 windows/amd64

# $(call each,COMMAND) runs COMMAND in every module, and stops at the first failure.
each = for module in $(MODULES); do (cd $$module && $(1)) || exit; done

.NOTPARALLEL:
.PHONY: soak check-install test test-soft test-races test-abi test-rxevm test-rxe proptest-long mutants rxevm deps \
	check-format check-tidy check-generated vet sidewayvet lint cross help

test: deps test-soft test-abi test-rxevm test-rxe ## install what is missing, then run every test

test-soft: ## the tests on soft0, with the race detector; needs only Go and gcc
	$(call each,SIDEWAY_DEVICE=soft0 go test -race $(TESTFLAGS) ./...)

test-races: ## a million wake-up races for each way of waiting, on soft0; not part of make test
	SIDEWAY_DEVICE=soft0 go test -count=1 -run TestWaitLosesNoWakeUp ./sideway -races 1000000

test-abi: deps ## the cgo core against the installed RDMA headers
	SIDEWAY_DEVICE=soft0 go test -count=1 -tags abi $(TESTFLAGS) ./sideway/internal/driver/ibverbs

test-rxevm: deps ## rxevm itself
	go test -count=1 -tags qemu $(TESTFLAGS) ./cmd/rxevm

test-rxe: deps rxevm ## the tests on rxe0, under each of KERNELS
	for kernel in $(KERNELS); do \
		echo "== kernel $$kernel" && "$(RXEVM)" -kernel $$kernel true </dev/null || exit; \
		$(call each,SIDEWAY_DEVICE=rxe0 go test -count=1 -p $(VMS) -tags rxe -exec "'$(RXEVM)' -kernel $$kernel" $(TESTFLAGS) ./...); \
	done

proptest-long: deps rxevm ## over 100,000 transitions and 10,000 programs against each of KERNELS, from a random seed
	for kernel in $(KERNELS); do \
		go test -count=1 -timeout 0 -v -tags rxe -exec "'$(RXEVM)' -kernel $$kernel -timeout 0" ./proptest \
			-run 'WalksGet|EqualsTheKernel' -walks 4500 -programs 10000 -rapid.seed 0 $(TESTFLAGS) || exit; \
	done

mutants: deps rxevm ## break the transition table and soft0, and require that the property tests notice
	proptest/testdata/mutants/run "$(RXEVM)" $(KERNELS)

SOAK ?= 20m
soak: deps rxevm ## SOAK of mixed traffic, kills, loss and flaps, on soft0 and on rxe0 at once
	SIDEWAY_DEVICE=soft0 go test -count=1 -timeout 0 -v ./sideway/internal/rig/soak -soak $(SOAK) & soft=$$!; \
	SIDEWAY_DEVICE=rxe0 go test -count=1 -timeout 0 -v -tags rxe -exec "'$(RXEVM)' -kernel $(lastword $(KERNELS)) -timeout 0" \
		./sideway/internal/rig/soak -soak $(SOAK); rxe=$$?; wait $$soft && exit $$rxe

check-install: ## go get and go install the module from outside, by git and by a file proxy
	.ci/check-install

bench: export BENCH_FILTER := $(value FILTER)
bench: ## ours against each baseline and target, as Markdown; takes FILTER, COUNT and KERNEL
	@$(MAKE) -s deps rxevm >&2
	@go run ./internal/bench -rxevm "$(RXEVM)" -kernel "$(KERNEL)" -count "$(COUNT)" -run "$$BENCH_FILTER" $(BENCHFLAGS)

# A snapshot belongs to one build of rxevm, so keep the path and the commit out of it.
rxevm: ## build bin/rxevm
	go build -trimpath -buildvcs=false -o "$(RXEVM)" ./cmd/rxevm

deps: ## install the missing Debian packages
	@.ci/install-packages

check-format: ## fail on a file that gofmt would change
	@files=$$(gofmt -l .) && [ -z "$$files" ] || { echo "Run gofmt -w on:" $$files >&2; exit 1; }

check-tidy: ## fail if go mod tidy would change anything
	$(call each,go mod tidy -diff)

check-generated: ## fail if go generate would change anything
	$(call each,"$(CURDIR)/.ci/check-generated")

vet: deps ## go vet, under every build tag
	for tags in $(TAG_SETS); do $(call each,go vet -tags $$tags ./...); done

sidewayvet: deps ## our own analyzer over our own code, under every build tag
	go build -trimpath -buildvcs=false -o "$(SIDEWAYVET)" ./cmd/sidewayvet
	for tags in $(TAG_SETS); do $(call each,go vet -vettool="$(SIDEWAYVET)" -tags $$tags ./...); done

lint: deps ## golangci-lint, under every build tag
	[ -x "$(LINT_DIR)/golangci-lint" ] || \
		GOBIN="$(LINT_DIR)" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)
	for tags in $(TAG_SETS); do \
		$(call each,"$(LINT_DIR)/golangci-lint" run --allow-serial-runners --build-tags $$tags ./...); \
	done

cross: ## build without cgo for each of CROSS_TARGETS, and vet the tests for the other systems
	for target in $(CROSS_TARGETS); do \
		export CGO_ENABLED=0 GOOS=$${target%/*} GOARCH=$${target#*/} && echo "== $$target"; \
		go build -o /dev/null ./... && { [ $$GOOS = linux ] || go vet ./...; } || exit; \
	done

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile
