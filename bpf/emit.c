/* Sends every sample to Python through its CPU's perf buffer. A run uses this or count.c. */

BPF_PERF_OUTPUT(emitted);

static enum disposition store_sample(struct invocation *inv, struct sample *s)
{
	struct cpu_key on_stack, *key = build_key(s, &on_stack);

	if (!key || emitted.perf_submit(inv->ctx, key->words, sizeof(key->words)))
		return RING_FULL;
	return COUNTED;
}
