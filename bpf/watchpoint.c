/* The watchpoint source. The kernel reports the watched address, not the byte accessed. */

static enum tally read_access(struct hit *hit, struct sample *s)
{
	s->addr = CONTEXT(hit->ctx, OFFSET(bpf_perf_event_data, addr));
	return COUNTED;
}
