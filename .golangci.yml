version: "2"
linters:
  default: standard
  enable: [copyloopvar, depguard, errorlint, gocritic, intrange, nolintlint, revive, unconvert, unparam, usetesting]
  settings:
    depguard:
      rules:
        # Each layer imports only itself and those before it. Tests may import any.
        sys:
          files: ["${config-path}/internal/sys/**", "!$test"]
          list-mode: lax
          allow: [&sys github.com/sluice/sluice/internal/sys]
          deny: &later [{pkg: github.com/sluice/sluice/, desc: imports run one way}]
        format:
          files: ["${config-path}/internal/format/**", "!$test"]
          list-mode: lax
          allow: [*sys, &format github.com/sluice/sluice/internal/format]
          deny: *later
        device:
          files: ["${config-path}/device/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, &device github.com/sluice/sluice/device]
          deny: *later
        streams:
          files: ["${config-path}/streams/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, *device, &streams github.com/sluice/sluice/streams]
          deny: *later
        memory:
          files: ["${config-path}/memory/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, *device, *streams, &memory github.com/sluice/sluice/memory]
          deny: *later
        kernel:
          files: ["${config-path}/internal/kernel/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, *device, *streams, *memory, &kernel github.com/sluice/sluice/internal/kernel]
          deny: *later
        moe:
          files: ["${config-path}/moe/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, *device, *streams, *memory, *kernel, &moe github.com/sluice/sluice/moe]
          deny: *later
        ops:
          files: ["${config-path}/ops/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, *device, *streams, *memory, *kernel, *moe, &ops github.com/sluice/sluice/ops]
          deny: *later
        language-models:
          files: ["${config-path}/examples/llm/**", "!$test"]
          list-mode: lax
          allow: [*sys, *format, *device, *streams, *memory, *kernel, *moe, *ops, github.com/sluice/sluice/examples/llm]
          deny: *later

        system-calls:
          files: ["!${config-path}/internal/sys/**"]
          deny:
            - {pkg: golang.org/x/sys/unix, desc: system calls belong in internal/sys}
            - {pkg: golang.org/x/sys/windows, desc: system calls belong in internal/sys}
        gorgonia:
          files:
            - "!$test"
            - "!${config-path}/ops/**"
            - "!${config-path}/examples/**"
            - "!${config-path}/bench/**"
            - "!${config-path}/internal/testing/**"
          deny:
            - {pkg: gorgonia.org/gorgonia, desc: ops is the only library package that knows Gorgonia}
            - {pkg: gorgonia.org/tensor, desc: ops is the only library package that knows Gorgonia}
        test-helpers:
          files: ["!$test", "!${config-path}/internal/testing/**"]
          deny: [{pkg: github.com/sluice/sluice/internal/testing, desc: it is for tests alone}]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/sluice/sluice]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
