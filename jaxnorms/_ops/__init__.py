"""One file an op: its public function, its checks, and its forward and backward rules."""
