// Lets a thread copy from a mapping, and survive if the file under it has shrunk.
//
// Touching such a page raises SIGBUS. The first guarded call in a process installs a handler. A
// SIGBUS from anywhere else goes to whatever had it before, and a handler that the program installs
// later is left in place.
#pragma once

namespace h5feed {

// Returns whether `body` ran to its end. It is not called if the signal is blocked on this thread,
// or has another handler by now. A fault abandons `body` without unwinding, so it must own nothing,
// hold no lock and not throw.
bool guarded(void (*body)(const void*), const void* argument);

template <class Body>
bool guarded(const Body& body) {
  return guarded([](const void* each) { (*static_cast<const Body*>(each))(); }, &body);
}

}  // namespace h5feed
