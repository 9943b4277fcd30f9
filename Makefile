# make test runs every test; .ci/run adds the static checks. make help lists the targets.
#
# Build tags:
#   rxe    tests that need the virtual machine; !rxe marks those that need the host, or never touch rxe0
#   model  tests that need the mlx5 model; !model marks those that never touch it
#   abi    tests that need the RDMA headers
#   qemu   rxevm's own tests, which boot machines
#   apidiff  the tests of make check-api, which need that tool

# The set-ups that .ci/each-setup knows.
KERNELS ?= 6.1 6.12
VM_SETUPS ?= $(KERNELS) siw
MODEL_SETUPS ?= roce infiniband direct
# The NICs whose shape soft0 takes for the upper layers' tests.
PROFILES ?= connectx connectx-ib e810 broadcom mana iwarp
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
APIDIFF_VERSION := v0.0.0-20261211212107-2c960c75c82f
APIDIFF_DIR := $(TOOLS)/apidiff-$(APIDIFF_VERSION)
RDMA_CORE_65 := $(TOOLS)/rdma-core-65
RXEVM := $(CURDIR)/bin/rxevm
MLX5MODEL := $(CURDIR)/bin/mlx5model
SIDEWAYVET := $(CURDIR)/bin/sidewayvet

MODULES := $(sort $(dir $(shell find . -name '.?*' -prune -o -name testdata -prune -o -name go.mod -print)))
# No one build has both the rxe and the !rxe files.
TAG_SETS := abi,qemu,apidiff rxe,model
CROSS_TARGETS := linux/amd64 linux/arm64 darwin/arm64 windows/amd64

# $(call each,COMMAND) runs COMMAND in every module, and stops at the first failure.
each = for module in $(MODULES); do (cd $$module && $(1)) || exit; done

# $(call on_setups,SETUPS,TAG,FLAGS) links each package that can reach a device once, and runs it on
# every set-up. test-soft has run the other packages, and go vet.
on_setups = $(call each,packages=$$("$(CURDIR)/.ci/device-packages" $(2)) && { [ -z "$$packages" ] || \
	SETUPS='$(1)' go test -count=1 -vet=off -tags $(2) $(3) -exec "'$(CURDIR)/.ci/each-setup'" $(TESTFLAGS) $$packages; })

# The race detector otherwise sleeps for a second in each process that exits.
export GORACE := atexit_sleep_ms=0 $(GORACE)

.NOTPARALLEL:
.PHONY: soak check-install test test-soft test-profiles test-model test-model-65 test-rxe-65 rdma-core-65 test-arm64 test-races test-abi test-rxevm \
	test-rxe test-cgocheck test-asan fuzz proptest-long mutants bench nic-report rxevm mlx5model deps \
	check-format check-tidy check-generated check-api record-api vet sidewayvet lint cross help

test: deps test-soft test-profiles test-model test-arm64 test-abi test-rxevm test-rxe ## install what is missing, then run every test

test-soft: ## the tests on soft0, with the race detector; needs only Go and gcc
	$(call each,SIDEWAY_DEVICE=soft0 go test -race $(TESTFLAGS) $$(go list ./... | grep -v /cmd/sidewayvet))
	SIDEWAY_DEVICE=soft0 go test $(TESTFLAGS) ./cmd/sidewayvet/... # the analyzers start no goroutine, and are slow under -race

test-profiles: ## the upper layers on soft0, in the shape of each of PROFILES
	SETUPS='$(addprefix soft0:,$(PROFILES))' go test -count=1 -vet=off -p 4 -exec "'$(CURDIR)/.ci/each-setup'" $(TESTFLAGS) \
		./sideway/cm ./sideway/connecter ./sideway/rsocket ./sideway/endpoint

test-model: deps mlx5model ## the tests on the real libmlx5 over the model, with the race detector, on each of MODEL_SETUPS
	$(call on_setups,$(MODEL_SETUPS),model,-race -p 4)

rdma-core-65:
	[ -e "$(RDMA_CORE_65)/lib/libmlx5.so.1" ] || micromamba create -q -y -p "$(RDMA_CORE_65)" -c conda-forge rdma-core=65

test-model-65: rdma-core-65 ## test-model under rdma-core 65 from conda-forge; needs micromamba, and is not part of make test
	RDMA_CORE="$(RDMA_CORE_65)" $(MAKE) test-model

test-arm64: deps ## the code that writes mlx5's rings, with arm64's barriers, under qemu-user
	GOARCH=arm64 CGO_ENABLED=0 go test -exec qemu-aarch64 $(TESTFLAGS) ./sideway/internal/driver/mlx5

test-races: ## a million wake-up races for each way of waiting, on soft0; not part of make test
	SIDEWAY_DEVICE=soft0 go test -count=1 -run TestWaitLosesNoWakeUp ./sideway -races 1000000

test-abi: deps ## the cgo core against the installed RDMA headers
	SIDEWAY_DEVICE=soft0 go test -count=1 -tags abi $(TESTFLAGS) ./sideway/internal/driver/ibverbs

test-rxevm: deps ## rxevm itself
	go test -count=1 -tags qemu $(TESTFLAGS) ./cmd/rxevm

# go test counts a package's time on all the set-ups together, which on a busy machine exceeds its default limit.
test-rxe: deps rxevm ## the tests in the virtual machine: on rxe0 under each of KERNELS, and on siw0
	SETUPS='$(VM_SETUPS)' .ci/each-setup true </dev/null
	$(call on_setups,$(VM_SETUPS),rxe,-p $(VMS) -timeout 20m)

test-cgocheck: deps mlx5model ## the tests on the model, on both data paths, with Go's full checks of cgo pointers; not part of make test
	export GOEXPERIMENT=cgocheck2; $(call on_setups,roce direct,model,-p 4)

# The model is loaded before the sanitizer's library, which must be told to accept that.
test-asan: deps mlx5model ## the tests on soft0 and the model under AddressSanitizer; not part of make test
	$(call each,SIDEWAY_DEVICE=soft0 go test -count=1 -vet=off -asan $(TESTFLAGS) $$("$(CURDIR)/.ci/device-packages" '') $$(go list ./... | grep /driver/))
	export ASAN_OPTIONS=verify_asan_link_order=0; $(call on_setups,roce direct,model,-asan -p 4)

FUZZ ?= 10m
fuzz: ## FUZZ of every fuzz test, all at once
	.ci/fuzz $(FUZZ)

test-rxe-65: deps rxevm rdma-core-65 ## the verbs on rxe0 under rdma-core 65, which flush needs; needs micromamba, and is not part of make test
	CGO_CFLAGS="-O2 -I$(RDMA_CORE_65)/include" go test -count=1 -tags abi -run ABI $(TESTFLAGS) ./sideway/internal/driver/ibverbs
	RDMA_CORE="$(RDMA_CORE_65)" SETUPS=6.12 go test -count=1 -vet=off -tags rxe -exec "'$(CURDIR)/.ci/each-setup'" $(TESTFLAGS) ./sideway
	RDMA_CORE="$(RDMA_CORE_65)" SETUPS=6.12 go test -count=1 -vet=off -tags rxe -exec "'$(CURDIR)/.ci/each-setup'" -run MayFlush $(TESTFLAGS) ./sideway/cm

proptest-long: deps rxevm mlx5model ## over 100,000 transitions and 10,000 programs against the model and each of KERNELS, from a random seed
	SETUPS='$(MODEL_SETUPS)' go test -count=1 -timeout 0 -v -tags model -exec "'$(CURDIR)/.ci/each-setup'" ./proptest \
		-run 'WalksKeep|EqualsTheKernel' -walks 4500 -programs 10000 -rapid.seed 0 $(TESTFLAGS)
	for kernel in $(KERNELS); do \
		go test -count=1 -timeout 0 -v -tags rxe -exec "'$(RXEVM)' -kernel $$kernel -timeout 0" ./proptest \
			-run 'WalksGet|EqualsTheKernel' -walks 4500 -programs 10000 -rapid.seed 0 $(TESTFLAGS) || exit; \
	done

mutants: deps rxevm ## break the transition table and soft0, and require that the property tests notice
	proptest/testdata/mutants/run "$(RXEVM)" $(KERNELS)

SOAK ?= 20m
SOAK_ON ?= soft0 model direct rxe0 siw0
soak_soft0 = SIDEWAY_DEVICE=soft0 go test
soak_model = SIDEWAY_DIRECT= go test -tags model -exec "'$(MLX5MODEL)'"
soak_direct = SIDEWAY_DIRECT=1 go test -tags model -exec "'$(MLX5MODEL)'"
soak_rxe0 = SIDEWAY_DEVICE=rxe0 go test -tags rxe -exec "'$(RXEVM)' -kernel $(lastword $(KERNELS)) -timeout 0"
soak_siw0 = SIDEWAY_DEVICE=siw0 go test -tags rxe -exec "'$(RXEVM)' -device siw0 -timeout 0"
soak: deps rxevm mlx5model ## SOAK of mixed traffic, kills, loss and flaps, on all of SOAK_ON at once; logs in bin/
	@$(foreach on,$(SOAK_ON),$(if $(soak_$(on)),,$(error SOAK_ON takes soft0, model, direct, rxe0 and siw0, not $(on))) \
		$(soak_$(on)) -count=1 -timeout 0 -v -run TestSoak ./sideway/internal/rig/soak -soak $(SOAK) >bin/soak-$(on).log 2>&1 & $(on)=$$!;) \
	status=0; $(foreach on,$(SOAK_ON),wait $$$(on) || status=1; sed 's/^/$(on): /' bin/soak-$(on).log;) exit $$status

check-install: ## go get and go install the module from outside, by git and by a file proxy
	.ci/check-install

bench: export BENCH_FILTER := $(value FILTER)
bench: ## ours against each baseline and target, as Markdown; takes FILTER, COUNT and KERNEL, or SIDEWAY_DEVICE for a NIC
	@$(if $(filter-out soft0,$(SIDEWAY_DEVICE)),,$(MAKE) -s deps rxevm >&2)
	@go run ./internal/bench -rxevm "$(RXEVM)" -kernel "$(KERNEL)" -count "$(COUNT)" -run "$$BENCH_FILTER" $(BENCHFLAGS)

nic-report: ## the tests and benchmarks on the NIC that SIDEWAY_DEVICE names, as a report to send back; installs nothing
	@.ci/nic-report

# A snapshot belongs to one build of rxevm, so keep the path and the commit out of it.
rxevm: ## build bin/rxevm
	go build -trimpath -buildvcs=false -o "$(RXEVM)" ./cmd/rxevm

mlx5model: ## build bin/mlx5model
	go build -buildvcs=false -o "$(MLX5MODEL)" ./cmd/mlx5model

deps: ## install the missing Debian packages
	@.ci/install-packages

check-format: ## fail on a file that gofmt would change
	@files=$$(gofmt -l .) && [ -z "$$files" ] || { echo "Run gofmt -w on:" $$files >&2; exit 1; }

check-tidy: ## fail if go mod tidy would change anything
	$(call each,go mod tidy -diff)

check-generated: ## fail if go generate would change anything
	$(call each,"$(CURDIR)/.ci/check-generated")

check-api: ## fail on a break of the last release's API that has no upgrade step in CHANGELOG.md
	[ -x "$(APIDIFF_DIR)/apidiff" ] || GOBIN="$(APIDIFF_DIR)" go install golang.org/x/exp/cmd/apidiff@$(APIDIFF_VERSION)
	PATH="$(APIDIFF_DIR):$$PATH" go test -tags apidiff $(TESTFLAGS) ./internal/apicheck
	PATH="$(APIDIFF_DIR):$$PATH" go run ./internal/apicheck

record-api: ## after a release, record its API for check-api
	go run ./internal/apicheck -record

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
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile
