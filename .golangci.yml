version: "2"

run:
  timeout: 10m

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - makezero
    - misspell
    - nilnesserr
    - nolintlint
    - reassign
    - revive
    - unconvert
  settings:
    # Imports point one way; docs/architecture.md shows the floors.
    depguard:
      rules:
        values:
          files: ["**/mtu/*.go", "**/gid/*.go", "**/ah/*.go", "**/qpstate/*.go"]
          deny:
            - pkg: github.com/rdma/rdma/sideway
              desc: mtu, gid, ah and qpstate need no device
        drivers:
          files: ["**/sideway/internal/driver/**", "!$test"]
          list-mode: lax
          allow: [github.com/rdma/rdma/sideway/internal/driver]
          deny:
            - pkg: github.com/rdma/rdma/sideway
              desc: a driver lies under sideway, and imports nothing above it
        verbs:
          files: ["**/sideway/*.go", "!**/cmd/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/rdma/rdma/sideway/internal/driver
            - github.com/rdma/rdma/sideway/internal/bridge
          deny:
            - pkg: github.com/rdma/rdma/sideway/
              desc: package sideway imports only its drivers and the bridge
        protocols:
          files:
            - "**/sideway/connecter/**"
            - "**/sideway/rsocket/**"
            - "**/sideway/endpoint/**"
            - "**/sideway/internal/engine/**"
            - "!$test"
          deny:
            - pkg: github.com/rdma/rdma/sideway/internal/driver/
              desc: what lies over sideway reaches a device through it, and names no driver
        rigs:
          files: ["$all", "!$test", "!**/sideway/internal/rig/**", "!**/pingpongtest/**"]
          deny:
            - pkg: github.com/rdma/rdma/sideway/internal/rig
              desc: only tests and other rigs import a test rig
            - pkg: github.com/rdma/rdma/internal/testbed
              desc: only tests and other rigs import a test rig
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T,*testing.B,testing.TB,*rapid.T"
        - name: error-naming
        - name: error-return
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: range
        - name: receiver-naming
        - name: unreachable-code
        - name: waitgroup-by-value
    staticcheck:
      # The defaults, less the QF group: those are matters of taste.
      checks: [all, -QF*, -ST1000, -ST1003, -ST1016, -ST1020, -ST1021, -ST1022]
  exclusions:
    generated: strict
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.[cC]lose\('
      - linters: [errcheck]
        text: 'fmt\.Fprint(f|ln)?. is not checked'

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]
