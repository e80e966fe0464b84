/* Identifies the current task, and decides whether it is part of the target. */

BPF_CGROUP_ARRAY(target_cgroup, 1);

static u64 group_leader(u64 task)
{
	return read_kernel_u64(task + OFFSET(task_struct, group_leader));
}

/* The task's id in our pid namespace, or 0 if it is outside that namespace.
 *
 * bpf_get_ns_current_pid_tgid() fails for tasks in a namespace nested in ours, so this searches the
 * task's struct pid, which has one number for each level of namespaces.
 */
static u32 task_id(u64 task)
{
	if (!IN_PID_NAMESPACE)
		return read_kernel_u32(task + OFFSET(task_struct, pid));

	u32 zero = 0;
	struct control *control = controls.lookup(&zero);

	if (!control)
		return 0;

	u64 pid = read_kernel_u64(task + OFFSET(task_struct, thread_pid));
	u32 level = read_kernel_u32(pid + OFFSET(pid, level));

#pragma nounroll
	for (u32 i = 1; i <= 32 && i <= level; i++) {
		u64 upid = pid + OFFSET(pid, numbers) + i * (OFFSET(upid, ns) + sizeof(void *));
		u64 ns = read_kernel_u64(upid + OFFSET(upid, ns)) + OFFSET(pid_namespace, ns);

		if (read_kernel_u32(ns + OFFSET(ns_common, inum)) == control->pid_namespace)
			return read_kernel_u32(upid + OFFSET(upid, nr));
	}
	return 0;
}

static u64 current_pid(void)
{
	if (IN_PID_NAMESPACE)
		return task_id(group_leader(bpf_get_current_task()));
	return bpf_get_current_pid_tgid() >> 32;
}

static u64 current_tid(void)
{
	return IN_PID_NAMESPACE ? task_id(bpf_get_current_task()) : (u32)bpf_get_current_pid_tgid();
}

/* Identifies the current process image. It changes at each exec, and when a pid is reused. */
static u64 current_image(void)
{
	u64 task = bpf_get_current_task();

	return read_kernel_u64(group_leader(task) + OFFSET(task_struct, start_time)) +
	       read_kernel_u64(task + OFFSET(task_struct, self_exec_id));
}

static u64 current_heap_start(void)
{
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));

	return mm ? read_kernel_u64(mm + OFFSET(mm_struct, start_brk)) : NA;
}

/* An upper bound on the process's resident size in bytes, rounded up by at most 1/64 so that it
 * takes few distinct values in a key. The kernel's counters are approximate, since each CPU (before
 * Linux 6.2, each thread) batches its updates, so RSS_SLACK pages are added.
 */
static u64 current_rss_bound(void)
{
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));
	u64 counters = mm + OFFSET(mm_struct, rss_stat), pages = RSS_SLACK;

	if (!mm)
		return NA;
#pragma unroll
	for (int i = 0; i < 4; i++)
		if (i != 2) /* MM_SWAPENTS */
			pages += read_kernel_u64(counters + i * RSS_STRIDE + RSS_COUNT);
	if (HUGETLB_USAGE != 0)
		pages += read_kernel_u64(mm + HUGETLB_USAGE);

	u64 step = power_of_two(pages) >> 6 ?: 1;

	return (pages / step + 1) * step * PAGE_BYTES;
}

static void read_comm(u64 task, u64 *comm)
{
	u64 name[2] = {};

	bpf_probe_read_kernel_str(name, sizeof(name), (void *)task + OFFSET(task_struct, comm));
	comm[0] = name[0];
	comm[1] = name[1];
}

/* Whether the current task, which has these names, passes --comm and --cgroup. */
static bool matches_comm_and_cgroup(u64 *comm, u64 *process_comm)
{
	if (FILTER_BY_COMM && !IS_TARGET_COMM(comm) && !IS_TARGET_COMM(process_comm))
		return false;
	return !FILTER_BY_CGROUP || target_cgroup.check_current_task(0) == 1;
}

/* Apply -C, --comm and --cgroup. The fields that are read for this stay in the sample. */
static bool is_target(struct invocation *inv, struct sample *s)
{
	if (!inv->cpu->is_selected)
		return false;
	if (IN_PID_NAMESPACE && (NEED_pid || NEED_tid || EVENTS_PER_CPU)) {
		s->pid = current_pid();
		if (!s->pid)
			return false;
	}
	if (NEED_comm || FILTER_BY_COMM)
		read_comm(bpf_get_current_task(), s->comm);
	if (NEED_process_comm || FILTER_BY_COMM)
		read_comm(group_leader(bpf_get_current_task()), s->process_comm);
	return matches_comm_and_cgroup(s->comm, s->process_comm);
}
