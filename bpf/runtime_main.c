/* The entry point of a runtime's BPF program, which runtimes.c reaches by a tail call.
 *
 * It sends one message for each sample, with the words that identify the running code and the
 * accessed object. The runtime's own file defines the three functions below, whose `out` is zeroed.
 */

static void read_code(struct reader *r, struct code_words *out);
/* Find the object that holds r->addr. */
static void find_object(struct reader *r, struct object_words *out);
/* Find the object that a register points to. The timer does not know the address of an instruction
 * that it has yet to decode, so Python then chooses among the objects of all the registers. */
static void object_at_register(struct reader *r, u64 value, struct object_words *out);

struct scratch {
	struct message message;
	u64 regs[32];
	u64 checked_pages[CHECKED_PAGES];
};

SHARED_ARRAY(process_settings, struct settings, PROCESS_SLOTS);
BPF_PERCPU_ARRAY(runtime_requests, struct runtime_request, 1); /* the main program's */
BPF_PERCPU_ARRAY(scratches, struct scratch, 1);
BPF_PERF_OUTPUT(messages);

int on_runtime_sample(void *ctx)
{
	u32 zero = 0;
	struct runtime_request *request = runtime_requests.lookup(&zero);
	struct scratch *scratch = scratches.lookup(&zero);
	struct control *control = controls.lookup(&zero);

	if (!request || !scratch || !control)
		return 0;

	u32 slot = request->slot;
	struct settings *settings = process_settings.lookup(&slot);
	struct message *message = &scratch->message;
	u64 thread = bpf_get_current_task() + OFFSET(task_struct, thread);

	if (!settings)
		return 0;
	/* A failed read zeroes its buffer, which can be larger than memset() allows here. */
	bpf_probe_read_user(scratch, sizeof(*scratch), (void *)NA);
	__builtin_memcpy(&message->request, request, sizeof(*request));
#pragma unroll
	for (int i = 0; i < REG_FS; i++)
		scratch->regs[i] = *(volatile u64 *)((char *)ctx + 8 * i);

	struct reader r = {
		.control = control,
		.settings = settings,
		.ip = scratch->regs[REG_RIP],
		.sample_ip = request->ip,
		.addr = request->addr,
		.thread_pointer = read_kernel_u64(thread + OFFSET(thread_struct, fsbase)),
		.regs = scratch->regs,
		.checked_pages = scratch->checked_pages,
	};

	if (request->wants_code)
		read_code(&r, &message->code);
	if (request->wants_data && r.addr != NA) {
		find_object(&r, &message->objects[0]);
	} else if (OBJECTS > 1 && request->wants_data && request->is_deferred) {
#pragma nounroll
		for (u32 i = 0; i < REG_ORIG_RAX; i++)
			object_at_register(&r, scratch->regs[i], &message->objects[i % OBJECTS]);
	}
	messages.perf_submit(ctx, message, sizeof(*message));
	return 0;
}
