/* Who was running, and whether they are the target. */

#ifdef TARGET_CGROUP
BPF_CGROUP_ARRAY(target_cgroup, 1);
#endif

static u64 leader_of(u64 task)
{
	return peek(task + OFFSET(task_struct, group_leader));
}

/* The task's id in our pid namespace; 0 if it is outside. The helper for this fails on tasks of
 * a namespace nested in ours. */
static u32 id_of(u64 task)
{
#if PID_NAMESPACE
	u64 pid = peek(task + OFFSET(task_struct, thread_pid));
	u32 level = peek32(pid + OFFSET(pid, level));

#pragma nounroll
	for (u32 i = 1; i <= 32 && i <= level; i++) {
		u64 upid = pid + OFFSET(pid, numbers) + i * (OFFSET(upid, ns) + sizeof(void *));
		u64 ns = peek(upid + OFFSET(upid, ns)) + OFFSET(pid_namespace, ns);

		if (peek32(ns + OFFSET(ns_common, inum)) == PID_NAMESPACE)
			return peek32(upid + OFFSET(upid, nr));
	}
	return 0;
#else
	return peek32(task + OFFSET(task_struct, pid));
#endif
}

#ifdef IS_TARGET_PID
/* Only for a PMU that cannot follow threads, whose events see everybody. */
static bool descends_from_target(u64 task)
{
#pragma nounroll
	for (int generation = 0; generation < 16; generation++) {
		u32 pid = id_of(leader_of(task));

		if (IS_TARGET_PID(pid))
			return true;
		task = peek(task + OFFSET(task_struct, real_parent));
	}
	return false;
}
#endif

static void read_comm(u64 task, u64 *comm)
{
	u64 name[2] = {};

	bpf_probe_read_kernel_str(name, sizeof(name), (void *)task + OFFSET(task_struct, comm));
	comm[0] = name[0];
	comm[1] = name[1];
}

/* Returns false if the task is not a target. */
static bool read_task(struct hit *hit, struct sample *s)
{
#if PID_NAMESPACE && (NEED_pid || NEED_tid || EVENTS_PER_CPU)
	s->pid = id_of(leader_of(bpf_get_current_task()));
	if (!s->pid)
		return false;
#if NEED_tid
	s->tid = id_of(bpf_get_current_task());
#endif
#elif NEED_pid || NEED_tid
	u64 ids = bpf_get_current_pid_tgid();

	s->pid = ids >> 32;
	s->tid = (u32)ids;
#endif
#if NEED_comm
	read_comm(bpf_get_current_task(), s->comm);
#endif
#if NEED_process_comm
	read_comm(leader_of(bpf_get_current_task()), s->process_comm);
#endif

	if (!hit->cpu->wanted)
		return false;
#ifdef IS_TARGET_PID
	if (!IS_TARGET_TID(s->tid) && !descends_from_target(bpf_get_current_task()))
		return false;
#endif
#ifdef IS_TARGET_COMM
	if (!IS_TARGET_COMM(s->comm) && !IS_TARGET_COMM(s->process_comm))
		return false;
#endif
#ifdef TARGET_CGROUP
	if (target_cgroup.check_current_task(0) != 1)
		return false;
#endif

#if NEED_image
	/* A reused pid has a later start, and each exec adds one. */
	u64 task = bpf_get_current_task();

	s->image = peek(leader_of(task) + OFFSET(task_struct, start_time)) +
		   peek(task + OFFSET(task_struct, self_exec_id));
#endif
#if NEED_heap_start
	u64 mm = peek(bpf_get_current_task() + OFFSET(task_struct, mm));

	s->heap_start = mm ? peek(mm + OFFSET(mm_struct, start_brk)) : NA;
#endif
#if NEED_uid || NEED_gid
	u64 owner = bpf_get_current_uid_gid();

	s->uid = (u32)owner;
	s->gid = owner >> 32;
#endif
#if NEED_cgroup_id
	s->cgroup_id = bpf_get_current_cgroup_id();
#endif
	return true;
}
