"""The native CPU library: its loader, the way to call it, and its C++ in `src`."""
