/* Builds a sample's key: the fields that the run groups by, as the generated STORE_KEY lists them.
 *
 * The stack is the fastest place for the key, but a wide key does not fit there beside its sample
 * and goes in a per-CPU scratch map. One entry is enough, because the kernel never runs one perf
 * event program on top of another.
 */

#define KEY_WORDS (sizeof(struct key) / 8)

struct cpu_key {
	u64 cpu_tag; /* the CPU number plus one, so that an empty row matches no key */
	u64 words[KEY_WORDS];
};

BPF_PERCPU_ARRAY(wide_keys, struct cpu_key, 1);

/* Fill in either `on_stack` or the CPU's scratch key, and return it. */
static struct cpu_key *build_key(struct sample *s, struct cpu_key *on_stack)
{
	u32 zero = 0;
	struct cpu_key *key = IS_WIDE ? wide_keys.lookup(&zero) : on_stack;

	if (key) {
		key->cpu_tag = s->cpu + 1;
		STORE_KEY;
	}
	return key;
}
