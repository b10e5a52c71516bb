version: "2"
linters:
  default: standard
  enable: [copyloopvar, errorlint, gocritic, intrange, nolintlint, revive, unconvert, unparam, usetesting]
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
