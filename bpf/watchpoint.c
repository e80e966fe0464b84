/* The watchpoint source. The kernel reports the watched address, not the byte accessed. */

static enum disposition read_access(struct invocation *inv, struct sample *s)
{
	s->addr = CTX_FIELD(inv->ctx, SAMPLE_ADDRESS);
	return COUNTED;
}
