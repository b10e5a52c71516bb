// Package memory manages the bytes that Sluice keeps on and near a device.
package memory
