// This module keeps OpenAI's client, which takes minutes to compile, out of Sluice's own.
module github.com/sluice/sluice/examples/serve/clienttest

go 1.26.0

require (
	github.com/openai/openai-go/v3 v3.111.0
	github.com/sluice/sluice v0.0.0
)

require (
	github.com/coder/websocket v1.8.15 // indirect
	github.com/pkg/errors v0.9.1 // indirect
	github.com/tidwall/gjson v1.20.6 // indirect
	github.com/tidwall/match v1.1.1 // indirect
	github.com/tidwall/pretty v1.3.0 // indirect
	github.com/tidwall/sjson v1.2.5 // indirect
)

replace github.com/sluice/sluice => ../../..
