/* Reports what mremap() does to an address space, since perf has no record for it.
 *
 * The hook is the tracepoint ma_write (Linux 6.1), which fires when a VMA is stored in the maple
 * tree of mappings. A tracepoint on system calls would be simpler, but would slow down every
 * system call on the machine. capture/sideband/mremap.py reads the events.
 */

#define MREMAP_FIXED 2
#define NO_WAKEUP 1 /* BPF_RB_NO_WAKEUP: the reader polls the ring */

BPF_RINGBUF_OUTPUT(mremap_events, MREMAP_RING_PAGES);
SHARED_ARRAY(mremap_losses, struct mremap_losses, 1);

struct mremap_call {
	u64 old_address, old_length, new_length, flags, new_address;
};

/* Returns whether the current task is inside mremap(), and if so fills in its arguments. */
static bool read_mremap_call(struct mremap_call *call)
{
	/* Old releases of bcc do not declare these two helpers. */
	void *(*get_current_task_btf)(void) = (void *)158;
	u64 (*task_pt_regs)(void *) = (void *)175;
	u64 regs = task_pt_regs(get_current_task_btf());

#if defined(__x86_64__)
	if (read_kernel_u64(regs + OFFSET(pt_regs, orig_ax)) != 25)
		return false;
	call->old_address = read_kernel_u64(regs + OFFSET(pt_regs, di));
	call->old_length = read_kernel_u64(regs + OFFSET(pt_regs, si));
	call->new_length = read_kernel_u64(regs + OFFSET(pt_regs, dx));
	call->flags = read_kernel_u64(regs + OFFSET(pt_regs, r10));
	call->new_address = read_kernel_u64(regs + OFFSET(pt_regs, r8));
	return true;
#elif defined(__aarch64__)
	if (read_kernel_u32(regs + OFFSET(pt_regs, syscallno)) != 216)
		return false;
	/* pt_regs starts with x0 to x4, and x0 is saved separately as it will hold the result. */
	bpf_probe_read_kernel(call, sizeof(*call), (void *)regs);
	call->old_address = read_kernel_u64(regs + OFFSET(pt_regs, orig_x0));
	return true;
#else
	return false;
#endif
}

/* The arguments of ma_write are (function, state, pivot, entry). One call of mremap() fires it
 * several times: for its result, and for the pieces of any VMA that it has to split. */
int on_vma_store(void *ctx)
{
	u64 vma = CTX_FIELD(ctx, 24);
	struct mremap_call call;

	if (!vma || !read_mremap_call(&call) || is_non_target_task())
		return 0;

	/* The kernel keeps other things in maple trees too. */
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));

	if (!mm || read_kernel_u64(vma + OFFSET(vm_area_struct, vm_mm)) != mm)
		return 0;

	struct mremap_event event = {
		.time = bpf_ktime_get_ns(),
		.pid = current_pid(),
		.tid = current_tid(),
		.old_address = call.old_address,
		.old_length = call.old_length,
	};

	if (call.flags & MREMAP_FIXED || call.new_length < call.old_length) {
		/* The arguments give the result. This VMA may be a piece of an unrelated mapping. */
		event.start = call.flags & MREMAP_FIXED ? call.new_address : call.old_address;
		event.length = call.new_length;
		event.page_offset = NA;
	} else {
		/* This VMA is the result, or a piece of the old mapping. Both have the old one's file. */
		event.start = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_start));
		event.length = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_end)) - event.start;
		event.page_offset = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_pgoff));
	}

	u32 zero = 0;
	struct mremap_losses *losses = mremap_losses.lookup(&zero);

	if (event.pid && losses && mremap_events.ringbuf_output(&event, sizeof(event), NO_WAKEUP))
		fetch_and_increment(&losses->count);
	return 0;
}
