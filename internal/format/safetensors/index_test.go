package safetensors

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
)

func TestAnIndexListsItsShardsUnlessItNamesTooManyTensors(t *testing.T) {
	var x Index
	if err := json.Unmarshal([]byte(`{"weight_map": {"a": "2", "b": "1", "c": "2"}}`), &x); err != nil || !slices.Equal(x.Shards(), []string{"1", "2"}) {
		t.Errorf("the shards are %q (%v)", x.Shards(), err)
	}
	err := json.Unmarshal([]byte(`{"weight_map": {`+strings.Repeat(`"":"",`, maxIndexTensors)+`"":""}}`), &x)
	if err == nil || !strings.Contains(err.Error(), "393216 tensors") {
		t.Errorf("the error is %v", err)
	}
}
