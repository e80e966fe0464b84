/* Definitions that all the files of the BPF program share. Start reading at main.c.
 *
 * capture/program.py concatenates the files into one text, because bcc rewrites map calls only in
 * the main file. In front of them it puts a #define for each option, and the structs that are
 * shared with Python. NEED_x is 1 if the run needs field x, and 0 otherwise. Options are tested
 * with plain `if`s, so every run type-checks all the code and the compiler removes what the run
 * does not use.
 *
 * program.py also replaces each use of OFFSET with the member's offset from the running kernel's
 * BTF. A member that the kernel lacks becomes MISSING(), which fails to assemble unless it is in
 * dead code.
 */

#define NA (~0ULL)
#define MISSING(member) ({ asm volatile("this kernel has no " member); 0; })
#define ONCE(x) (*(volatile typeof(x) *)&(x))

/* An array map that Python accesses through mmap. It avoids the bpf system call, during which the
 * kernel drops every sample on that CPU. */
#define SHARED_ARRAY(name, type, entries) \
	BPF_F_TABLE("array", u32, type, name, entries, BPF_F_MMAPABLE)

SHARED_ARRAY(cpu_states, struct cpu_state, CPU_LIMIT);
SHARED_ARRAY(controls, struct control, 1);

/* The state of one invocation of the program, which handles one sample. */
struct invocation {
	void *ctx;
	u64 event; /* the event's index in SourcePlan.events */
	u64 data;  /* address of the kernel's perf_sample_data */
	struct control *control;
	struct cpu_state *cpu;
	struct counts *counts;
	u32 buffer; /* which half of the counts and rows this invocation writes */
};

/* Atomically add one and return the old value. A fetching atomic is also a full memory barrier,
 * which a non-fetching one is not on arm64 or POWER.
 *
 * The instruction is emitted as raw bytes, because many releases of bcc target a BPF version that
 * lacks it. The .set symbols convert the registers that the compiler chose into their numbers.
 */
static u64 fetch_and_increment(u64 *counter)
{
	u64 value = 1;

	asm volatile(".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n"
		     ".set .Lnumber_of_r\\n, \\n\n"
		     ".endr\n"
		     ".byte 0xdb\n" /* BPF_STX | BPF_ATOMIC | BPF_DW */
		     ".byte .Lnumber_of_%[value] * 16 + .Lnumber_of_%[counter]\n"
		     ".short 0\n"
		     ".long 1\n" /* BPF_ADD | BPF_FETCH */
		     : [value] "+r"(value)
		     : [counter] "r"(counter)
		     : "memory");
	return value;
}

/* Read a word of kernel memory. A failed read gives 0. */
static u64 read_kernel_u64(u64 address)
{
	u64 value;

	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}

static u32 read_kernel_u32(u64 address)
{
	u32 value;

	bpf_probe_read_kernel(&value, sizeof(value), (void *)address);
	return value;
}

/* The verifier rewrites a direct load from the context, so CTX_FIELD sees the UAPI struct
 * bpf_perf_event_data, or a raw tracepoint's arguments. read_kernel_u64() sees the real struct
 * bpf_perf_event_data_kern, which points to the event and to its perf_sample_data. */
#define CTX_FIELD(ctx, offset) (*(u64 *)((char *)(ctx) + (offset)))
#define SAMPLE_ADDRESS OFFSET(bpf_perf_event_data, addr)
#define SAMPLE_PERIOD OFFSET(bpf_perf_event_data, sample_period)
#define PERF_EVENT(ctx) read_kernel_u64((u64)(ctx) + OFFSET(bpf_perf_event_data_kern, event))
#define SAMPLE_DATA(ctx) read_kernel_u64((u64)(ctx) + OFFSET(bpf_perf_event_data_kern, data))

/* perf reports a missing value as 0. */
static u64 zero_to_na(u64 value)
{
	return value ?: NA;
}

/* Read a member of perf_sample_data for which 0 means "missing". */
static u64 read_sample_data(struct invocation *inv, u64 offset)
{
	return zero_to_na(read_kernel_u64(inv->data + offset));
}

static bool in_kernel(u64 address)
{
	return address >> 63;
}

/* The remaining functions are used by the C expressions of the field table. */

static u64 round_down_to(u64 address, u64 size)
{
	return address == NA ? NA : address & ~(size - 1);
}

static u64 differ(u64 a, u64 b)
{
	return a == NA || b == NA ? NA : a != b;
}

/* Round down to a power of two, by copying the highest set bit into all lower ones. */
static u64 power_of_two(u64 value)
{
	u64 smeared = value;

#pragma unroll
	for (int shift = 1; shift < 64; shift *= 2)
		smeared |= smeared >> shift;
	return value == NA ? NA : smeared ^ smeared >> 1;
}

static u64 hash_combine(u64 hash, u64 word)
{
	hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
	return hash ^ hash >> 29;
}

