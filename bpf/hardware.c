/* The hardware source. It copies what the PEBS, IBS or POWER driver wrote to perf_sample_data, and
 * applies the corrections that sources/hardware.py asks for. */

#define SAMPLE_IP (1 << 0)
#define SAMPLE_ADDR (1 << 3)
#define SAMPLE_WEIGHTS (1 << 14 | 1 << 24)
#define SAMPLE_DATA_SRC (1 << 15)
#define SAMPLE_TRANSACTION (1 << 17)
#define OP_LOAD 2
#define OP_STORE 4

static enum disposition read_access(struct invocation *inv, struct sample *s)
{
	u64 valid = ~0ULL;

	/* Members that sample_flags does not mark as valid hold stack garbage. */
	if (FLAGS_SAMPLE_FIELDS)
		valid = read_kernel_u64(inv->data + OFFSET(perf_sample_data, sample_flags));
	/* On POWER the registers are those of the interrupt, which comes after the access. */
	if (IP_IN_SAMPLE_DATA && valid & SAMPLE_IP) {
		s->ip = read_kernel_u64(inv->data + OFFSET(perf_sample_data, ip));
		s->cpumode = in_kernel(s->ip) ? MODE_KERNEL : MODE_USER;
	}
	if (valid & SAMPLE_DATA_SRC)
		s->data_src = read_kernel_u64(inv->data + OFFSET(perf_sample_data, data_src));
	/* Before commit 89dc568e8c0b, the kernel marks the stores of Intel's E-cores as loads. */
	if (IS_STORE_EVENT(s->event) && s->data_src != NA && s->data_src & OP_LOAD)
		s->data_src = s->data_src & ~OP_LOAD | OP_STORE;
	if (ONLY_OPS && (s->data_src == NA || !(s->data_src & (OP_LOAD | OP_STORE))))
		return NOT_MEMORY;
	if (ONLY_OPS && !(s->data_src & ONLY_OPS))
		return FILTERED;
	if (in_kernel(s->ip) ? ONLY_USER : ONLY_KERNEL)
		return FILTERED;
	if (valid & SAMPLE_ADDR)
		s->addr = read_sample_data(inv, OFFSET(perf_sample_data, addr));
	if (valid & SAMPLE_WEIGHTS) {
		u64 weight = read_kernel_u64(inv->data + OFFSET(perf_sample_data, weight));

		s->local_weight = zero_to_na((u32)weight);
		s->ins_lat = zero_to_na((u16)(weight >> 32));
		s->retire_lat = zero_to_na(weight >> 48);
	}
	if (LOAD_LATENCY_OVER && s->data_src & OP_LOAD &&
	    (s->local_weight == NA || s->local_weight <= LOAD_LATENCY_OVER))
		return FILTERED;
	if (NEED_txn && valid & SAMPLE_TRANSACTION)
		s->txn = read_kernel_u64(inv->data + OFFSET(perf_sample_data, txn));
	return COUNTED;
}
