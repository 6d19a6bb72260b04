"""Process infrastructure: workers, supervision, shared memory and all-reduce."""
