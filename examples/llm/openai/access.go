package openai

import (
	"crypto/sha256"
	"crypto/subtle"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

// checkAccess keeps out web pages and, given a key, all who lack it.
//
// A browser names the page's origin in every request that can change anything, or whose answer the page
// could read. A page can still share our origin, by having its own name resolve to our address; but then
// the request names that host, and has no key.
func (h *Handler) checkAccess(r *http.Request) error {
	if origin := r.Header.Get("Origin"); origin != "" {
		if from, err := url.Parse(origin); err != nil || from.Host == "" || !strings.EqualFold(from.Host, r.Host) {
			return failuref(http.StatusForbidden, "forbidden_origin", "web pages of other origins cannot use this server")
		}
	}
	switch {
	case h.opts.APIKey == "" && !isLoopback(r.Host):
		return failuref(http.StatusForbidden, "forbidden_host", "without an API key, this server answers only to localhost and loopback addresses")
	case h.opts.APIKey != "" && r.URL.Path != "/health" && !hasKey(r, h.opts.APIKey):
		return failuref(http.StatusUnauthorized, "invalid_api_key", "the API key is missing or wrong: send it as Authorization: Bearer KEY")
	}
	return nil
}

func isLoopback(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	address, err := netip.ParseAddr(name)
	return err == nil && address.IsLoopback() || strings.EqualFold(strings.TrimSuffix(name, "."), "localhost")
}

// hasKey compares hashes, so that its time tells nothing, not even the key's length.
func hasKey(r *http.Request, key string) bool {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	got, want := sha256.Sum256([]byte(strings.TrimSpace(token))), sha256.Sum256([]byte(key))
	return subtle.ConstantTimeCompare(got[:], want[:]) == 1 && strings.EqualFold(scheme, "Bearer")
}
