// Package devicetest tests devices, and code that uses them.
//
// [Conformance] checks an implementation against the contract of package device. Three wrappers,
// which stack in any order, bring out mistakes that a well-behaved CPU would forgive:
//
//   - [Discrete] poses as a GPU with memory of its own, and checks every address.
//   - [Delay] runs work as late and as far out of order as events allow.
//   - [Faulty] fails calls, limits memory and finds leaks.
//
// [Each] runs a test on the usual combinations. Closing a wrapper closes the device inside it.
package devicetest
