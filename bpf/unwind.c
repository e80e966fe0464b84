/* Unwinds user stacks on x86-64, with the rules that memtrace.unwind derives from each binary.
 *
 * Python uploads the rules for one page of code at a time. If a stack reaches a page that is not
 * here yet, the rest of it is sent as a copy. Python then finishes that stack and uploads the page.
 * Every sample's stack is sent as a copy on kernels whose verifier cannot check the loop over the
 * frames. unwind/walk.py takes the same steps as unwind_frame().
 *
 * All state that lasts from one frame to the next is in `struct unwind_state`, in a map. The verifier
 * then sees the same state at the top of the loop whichever path led there, and can prune.
 */

#define CS_64_BIT 0x33
#define RED_ZONE 128 /* bytes below the stack pointer that a function may use */
#define STATES_PER_CPU 2  /* A uprobe's program can be interrupted or preempted by another. */
#define SHORT_LOOP 20 /* frames that even an old verifier can check one by one */
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

SHARED_ARRAY(unwinder_controls, struct unwinder_control, 1);
SHARED_ARRAY(unwind_rules, struct unwind_rule, MAX_RULES);
SHARED_ARRAY(rule_pages, struct rule_page, RULE_PAGES);
SHARED_ARRAY(page_buckets, struct page_bucket, PAGE_BUCKETS);
BPF_ARRAY(unwind_states, struct unwind_state, STATES_PER_CPU * CPU_LIMIT);
BPF_PERF_OUTPUT(stack_copies);

enum progress { UNWIND_NEXT, UNWIND_DONE, UNWIND_CUT, UNWIND_DEFER };

/* Reads a word of the user stack, or returns UNKNOWN_VALUE. A frame's saved registers are
 * adjacent, so a window of several words is read at once. */
static u64 read_stack_word(struct control *control, struct unwind_state *u, u64 address)
{
	u64 start = address & -sizeof(u->window);

	if (!LIKELY(ONCE(u->window_start) == start)) {
		if (!LIKELY((ONCE(u->window_start) ^ start) < SMALL_PAGE))
			ONCE(u->stack_page) = direct_map_page(control, start);
		ONCE(u->window_start) = start;
		/* If the page has no address, the read fails and leaves zeros. */
		bpf_probe_read_kernel(u->window, sizeof(u->window),
				      (void *)ONCE(u->stack_page) + start % SMALL_PAGE);
	}
	if (!LIKELY(ONCE(u->stack_page) && address % 8 == 0))
		return UNKNOWN_VALUE;
	return u->window[address % sizeof(u->window) / 8];
}

static u64 evaluate(struct control *control, struct unwind_state *u, struct register_rule *rule)
{
	u64 value = u->copy.registers[rule->base % REGISTER_SLOTS] + rule->offset;

	return rule->loads ? read_stack_word(control, u, value) + rule->addend : value;
}

/* Returns the number of the rule at an offset in a file, or NA if its page is not cached. */
static u64 look_up_rule(struct unwind_state *u, u64 file, u64 offset)
{
	u64 key = hash_combine(file, offset / SMALL_PAGE) | 1;
	u32 at = (key >> 32) % PAGE_BUCKETS;
	struct page_bucket *bucket = page_buckets.lookup(&at);

	u->copy.page_key = key;
	u->copy.offset = offset;
	if (!bucket)
		return NA;
#pragma unroll
	for (int way = 0; way < PAGE_WAYS; way++) {
		at = ONCE(bucket->slots[way]);

		struct rule_page *page = rule_pages.lookup(&at);

		if (LIKELY(page && ONCE(page->key) == key)) {
			u64 number = ONCE(page->rules[offset % SMALL_PAGE]);

			/* Python clears the key before it rewrites a page. */
			return LIKELY(ONCE(page->key) == key) ? number : NA;
		}
	}
	return NA;
}

/* Puts a small direct-mapped cache in front of look_up_rule(), whose large tables leave the CPU's
 * caches between samples. An entry is the high bits of a hash, with the rule number below them. */
static u64 look_up_rule_cached(struct unwind_state *u, u64 file, u64 offset)
{
	u64 hash = hash_combine(hash_combine(file, offset), 0), *entry = &u->recent_rules[hash % RECENT_RULES];

	if (LIKELY((*entry ^ hash) < MAX_RULES))
		return *entry % MAX_RULES;

	u64 number = look_up_rule(u, file, offset);

	if (number != NA)
		*entry = hash & -MAX_RULES | number;
	return number;
}

/* Sets `u->vma` to the VMA that holds an address. The previous one is kept too, because a
 * stack often alternates between a program and one library. */
static bool select_vma(struct control *control, struct unwind_state *u, u64 ip)
{
	if (LIKELY(ip - u->vma.start < u->vma.size))
		return true;

	struct vma_info previous = u->vma;

	u->vma = u->previous_vma;
	u->previous_vma = previous;
	return LIKELY(ip - u->vma.start < u->vma.size) ||
	       find_vma(control, &u->vma, u->node, ip);
}

static enum progress apply_rule(struct control *control, struct unwind_state *u, struct unwind_rule *rule)
{
	u64 *registers = u->copy.registers;
	u64 kind = rule->kind, sp = registers[SLOT_SP], bp = registers[SLOT_BP];

	if (kind == RULE_ENTRY || (kind == RULE_GO && !bp))
		return UNWIND_DONE;
	if (kind == RULE_NONE || (kind == RULE_FRAME_POINTER && bp - sp > MAX_FRAME_SIZE))
		return UNWIND_CUT;
	/* The CFA is computed first, because the other rules refer to it. */
#pragma nounroll
	for (int i = 0; i < RULE_REGISTERS; i++)
		registers[SLOT_CFA + i] = evaluate(control, u, &rule->registers[i]);
	if (rule->kind == RULE_CALL && registers[SLOT_CFA] < registers[SLOT_SP])
		return UNWIND_CUT;
#pragma unroll
	for (int i = 0; i < SLOT_IP; i++)
		ONCE(registers[i]) = UNKNOWN_VALUE;
	registers[SLOT_SP] = registers[SLOT_CFA];
	registers[SLOT_BP] = registers[SLOT_CALLERS_BP];
	registers[SLOT_BX] = registers[SLOT_CALLERS_BX];
	/* A call can be a function's last instruction, so the caller is looked up by its last byte. */
	registers[SLOT_IP] = registers[SLOT_RETURN] - (rule->kind != RULE_SIGNAL);
	return UNWIND_NEXT;
}

/* Adds the frame that the registers describe, and leaves them describing its caller. */
static enum progress unwind_frame(struct control *control, struct unwind_state *u, u32 limit)
{
	struct vma_info *code = &u->vma;
	u64 ip = u->copy.registers[SLOT_IP];

	if (!select_vma(control, u, ip) || !code->is_code)
		return UNWIND_CUT;
	if (ONCE(u->copy.frames_left) != limit)
		add_frame(&u->stack, ip + 1);

	u64 number = JIT_RULE;

	if (LIKELY(code->key))
		number = look_up_rule_cached(u, code->key, ip - code->start + code->offset);
	if (number == NA)
		return UNWIND_DEFER;

	u32 at = number;
	struct unwind_rule *rule = unwind_rules.lookup(&at);

	return rule ? apply_rule(control, u, rule) : UNWIND_CUT;
}

/* Returns a register's value if it points into the copy. Otherwise, all that can affect unwinding
 * is whether it is null. */
static u64 value_for_hash(struct stack_copy *copy, u64 value)
{
	return value - copy->start < copy->size ? value : !value;
}

/* Hashes all that determines how a copy unwinds. A loop that faults then sends its stack only
 * once, and does not fill the buffer. */
static u64 hash_copy(struct unwind_state *u)
{
	struct stack_copy *copy = &u->copy;
	u64 hash = hash_combine(hash_combine(copy->inner_frames, copy->page_key), current_image());

	hash = hash_combine(hash_combine(hash, copy->pid), copy->start);
	hash = hash_combine(hash, value_for_hash(copy, copy->registers[SLOT_BP]));
	ONCE(copy->id) = hash_combine(hash, value_for_hash(copy, copy->registers[SLOT_BX]));
	hash = ONCE(copy->id);
#pragma nounroll
	for (u64 at = RED_ZONE; at < COPIED_PAGES * SMALL_PAGE && at < ONCE(copy->size); at += 128) {
#pragma unroll
		for (int i = 0; i < 16; i++)
			hash = (hash ^ u->words[at / 8 + i]) * 0x9e3779b97f4a7c15ULL;
		hash ^= hash >> 29;
	}
	return hash;
}

/* Sends the frames so far and the raw memory of the other frames. Returns the copy's id, or NA. */
static u64 send_copy(void *ctx, struct control *control, struct unwind_state *u)
{
	struct stack_copy *copy = &u->copy;
	u64 sp = copy->registers[SLOT_SP];
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));
	u64 start_stack = read_kernel_u64(mm + OFFSET(mm_struct, start_stack));

	copy->inner_frames = send_frames(ctx, &u->stack);
	if (copy->inner_frames == NA || !find_vma(control, &u->vma, u->node, sp))
		return NA;

	u64 end = u->vma.start + u->vma.size;

	copy->start = sp - RED_ZONE & -8;
	copy->end = start_stack >= sp && start_stack < end ? start_stack + 8 : end;
	ONCE(copy->size) = 0;
#pragma nounroll
	for (int i = 0; i < COPIED_PAGES && copy->start + ONCE(copy->size) < copy->end; i++) {
		u64 mapped = direct_map_page(control, copy->start + ONCE(copy->size));
		u64 size = ONCE(copy->size), skipped = (copy->start + size) % SMALL_PAGE;

		if (size > (COPIED_PAGES - 1) * SMALL_PAGE)
			return NA;
		/* If the page has no address, the read fails and leaves zeros. */
		bpf_probe_read_kernel(u->words + size / 8, SMALL_PAGE - skipped, (void *)mapped + skipped);
		ONCE(copy->size) = size + SMALL_PAGE - skipped;
	}
	if (copy->size > copy->end - copy->start)
		copy->size = copy->end - copy->start;
	copy->pid = current_pid();
	copy->time = bpf_ktime_get_ns();
	copy->id = hash_copy(u) | IS_COPY;

	u64 size = ONCE(copy->size);
	u32 slot = copy->id % REMEMBERED;
	u64 *sent = stacks_sent.lookup(&slot);

	if (!sent || size > COPIED_PAGES * SMALL_PAGE)
		return NA;
	size += sizeof(*copy);
	if (*sent != copy->id &&
	    (NEED_alloc_origin && !ctx ? submit_from_uprobe(copy, size) :
					 stack_copies.perf_submit(ctx, copy, size)))
		return NA;
	*sent = copy->id;
	return copy->id;
}

/* Appends up to `limit` user frames, starting from the registers in `u`. */
static void unwind(struct control *control, struct unwind_state *u, u32 limit)
{
	u->vma.size = u->previous_vma.size = 0;
	u->window_start = NA;
	u->stack_page = 0;
	u->copy.registers[SLOT_UNKNOWN] = UNKNOWN_VALUE;
	u->copy.frames_left = limit;
	add_frame(&u->stack, u->copy.registers[SLOT_IP]);
	ONCE(u->progress) = UNWIND_DEFER;
	if (!CHECKS_LONG_LOOPS && limit > SHORT_LOOP) {
		u->copy.offset = u->copy.page_key = NA; /* No page is missing. */
		return;
	}
#pragma nounroll
	for (u32 i = 0; i < limit; i++) {
		ONCE(u->progress) = unwind_frame(control, u, limit);
		if (!LIKELY(ONCE(u->progress) == UNWIND_NEXT && --ONCE(u->copy.frames_left)))
			break;
	}
}

/* Sends the stack, whether or not it is complete, and releases `u`. Returns its id, or NA. */
static u64 finish_stack(void *ctx, struct control *control, struct unwind_state *u)
{
	u64 id = ONCE(u->progress) == UNWIND_DEFER ? send_copy(ctx, control, u) : NA;

	if (id == NA) {
		if (ONCE(u->progress) != UNWIND_DONE)
			add_frame(&u->stack, CUT_FRAME);
		id = send_frames(ctx, &u->stack);
	}
	ONCE(u->users) = 0;
	return id;
}

/* Claims one of this CPU's scratch states, or returns NULL. Clearing `users` releases it. */
static struct unwind_state *claim_scratch(void)
{
	u32 at = STATES_PER_CPU * bpf_get_smp_processor_id();
	struct unwind_state *u = unwind_states.lookup(&at);

	if (u && !fetch_and_increment(&u->users))
		return u;
	at++;
	u = unwind_states.lookup(&at);
	return u && !fetch_and_increment(&u->users) ? u : NULL;
}

static bool is_unwinder_enabled(void)
{
	u32 zero = 0;
	struct unwinder_control *control = unwinder_controls.lookup(&zero);

	return control && control->is_enabled;
}

/* Returns the id of a sample's stack, or NA. The task's user registers are at the top of its kernel
 * stack, whether it was already in the kernel or this event interrupted user code. */
static u64 sampled_stack(struct invocation *inv, bool kernel)
{
	/* Old bcc lacks bpf_get_current_task_btf() and bpf_task_pt_regs(), so they go by number. */
	void *(*current_task_with_type)(void) = (void *)158;
	void *(*task_registers)(void *) = (void *)175;
	struct unwind_state *u = claim_scratch();
	u64 task = bpf_get_current_task();

	if (!u)
		return NA;
	if (!add_kernel_frames(inv->ctx, &u->stack, kernel)) {
		ONCE(u->users) = 0;
		return NA;
	}

	u64 *registers = u->copy.registers;

	bpf_probe_read_kernel(registers, 8 * SLOT_CFA, task_registers(current_task_with_type()));
	ONCE(u->progress) = UNWIND_DONE;
	if (registers[SLOT_IP] && !(read_kernel_u32(task + OFFSET(task_struct, flags)) & PF_KTHREAD)) {
		if (!has_memory(task))
			ONCE(u->progress) = UNWIND_CUT;
		else if ((u16)registers[SLOT_CS] == CS_64_BIT && is_unwinder_enabled())
			unwind(inv->control, u, MAX_FRAMES);
		else
			add_frames_by_pointers(inv->ctx, &u->stack, MAX_FRAMES);
	}
	return finish_stack(inv->ctx, inv->control, u);
}

/* Returns the id of a uprobe's user stack, which starts at these registers, or NA. */
static u64 user_stack(void *ctx, u64 ip, u64 sp, u64 bp, u32 limit)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);
	struct unwind_state *u = control ? claim_scratch() : NULL;

	if (!u)
		return NA;
	u->stack.depth = 0;
#pragma unroll
	for (int i = 0; i < SLOT_IP; i++)
		ONCE(u->copy.registers[i]) = UNKNOWN_VALUE;
	u->copy.registers[SLOT_IP] = ip;
	u->copy.registers[SLOT_SP] = sp;
	u->copy.registers[SLOT_BP] = bp;
	ONCE(u->progress) = UNWIND_DONE;
	if (is_unwinder_enabled())
		unwind(control, u, limit);
	else
		add_frames_by_pointers(ctx, &u->stack, limit);
	return finish_stack(NULL, control, u);
}

/* unwind/live/rule_cache.py runs this on memtrace's own mappings, to learn the keys of files. */
int identify_mapping(void *ctx)
{
	u32 zero = 0;
	struct control *control = controls.lookup(&zero);
	struct unwinder_control *request = unwinder_controls.lookup(&zero);

	return control && request && find_vma(control, &request->vma, request->node, request->address);
}
