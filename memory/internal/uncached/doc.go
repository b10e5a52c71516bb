// Package uncached writes memory that a device is about to read.
//
// A device that reads lines out of the cores' caches is slow, and slows the cores too. So reading a
// file into a small buffer and copying that past the caches beats reading it into place.
package uncached
