/* HotSpot: the words that identify a sample's Java frames, and the class of the object it accessed.
 *
 * runtimes/hotspot/settings.py declares the structs and fills in `struct settings`, and
 * runtimes/hotspot/runtime.py turns the words into names.
 */

#define WALK_STEPS (STACKS ? 200 : 100)
#define FREE_SEGMENT 0xff
#define LARGEST_JAVA_FRAME (1 << 20)
#define SCANNED_WORDS 32    /* before the address, in which an object's header is looked for */
#define TRIES 3		    /* headers to try from the registers, and as many from the scan */
#define TLAB_PREFETCH 1024  /* how far past its allocation buffer a thread may prefetch */

/* The words around an interpreted frame's base pointer, as frame_x86.hpp lays them out. */
struct interpreted_frame {
	u64 bytecode, locals, pool_cache, profile, mirror, method, last_sp, caller_sp;
	u64 caller_bp, return_address; /* The base pointer points here. */
};

/* Where a thread left Java code: JavaFrameAnchor. */
struct anchor {
	u64 sp, ip, bp;
};

/* What the walk of the stack reads next. */
enum walk_step {
	WALK_ENDS, READ_SEGMENT, READ_BLOB, READ_INTERPRETED, READ_WRAPPER, READ_ANCHOR, READ_IP,
	READ_BP_AND_IP
};

/* Loops keep their state here, so that the verifier sees the same state in each iteration. */
struct workspace {
	struct anchor at; /* the registers of the frame that the walk has reached */
	u64 step, address, size, blob;
	u64 access_ip, size_in_epilogue, size_in_prologue, size_of_stub; /* of the innermost frame */
	u64 candidates[SCANNED_WORDS], limit; /* addresses at which the object may start */
	union { /* what was read last */
		u8 bytes[BLOB_HEADER_SIZE];
		u8 klass[KLASS_HEADER_SIZE];
		u64 words[SCANNED_WORDS];
		struct interpreted_frame frame;
		struct anchor anchor;
	};
};

BPF_PERCPU_ARRAY(workspaces, struct workspace, 1);

/* A field of a structure that has been copied, at an offset that the JVM chose. */
#define FIELD(type, copy, offset) (*(type *)&(copy)[(offset) & sizeof(copy) - sizeof(type)])

static struct workspace *get_workspace(void)
{
	u32 zero = 0;

	return workspaces.lookup(&zero);
}

/* All ones or 0. A branch in a loop would multiply the verifier's work. */
static u64 mask_if_zero(u64 value)
{
	return mask_if_less(value, 1);
}

static bool is_java_code(struct reader *r, u64 ip)
{
	return ip - r->settings->code_start < r->settings->code_size;
}

/* The thread's JavaThread. Java code keeps it in r15, and the JVM in pthread-specific data. */
static u64 java_thread(struct reader *r)
{
	if (is_java_code(r, r->ip))
		return r->regs[REG_R15];
	return r->settings->thread_slot ? user_u64(r, r->thread_pointer + r->settings->thread_slot) : 0;
}

static void ask_for(struct workspace *w, enum walk_step step, u64 address, u64 size)
{
	w->step = step;
	w->address = address;
	w->size = size;
}

/* Start on the frame that `w->at` describes. */
static void enter_frame(struct reader *r, struct workspace *w)
{
	struct settings *s = r->settings;
	u64 ip = w->at.ip;

	if (ip == s->call_stub_return) {
		/* The JVM made this call. Its frame leads to the Java code before that, if any. */
		ask_for(w, READ_WRAPPER, w->at.bp - 6 * 8, 8);
	} else if (ip - s->interpreter_start < s->interpreter_size) {
		if (w->at.bp - w->at.sp < LARGEST_JAVA_FRAME)
			ask_for(w, READ_INTERPRETED, w->at.bp - 8 * 8, sizeof(w->frame));
	} else if (is_java_code(r, ip)) {
		/* The code cache has up to three heaps, each with a map of its segments. */
		u64 first = mask_if_less(ip, s->code_heap_1), third = ~mask_if_less(ip, s->code_heap_2);
		u64 second = ~(first | third);
		u64 heap = s->code_heap_0 & first | s->code_heap_1 & second | s->code_heap_2 & third;
		u64 map = s->segment_map_0 & first | s->segment_map_1 & second | s->segment_map_2 & third;
		u64 segment = (ip - heap) >> s->segment_shift;

		w->blob = heap + (segment << s->segment_shift) + s->block_header_size;
		ask_for(w, READ_SEGMENT, map + segment, 1);
	}
}

/* A segment's byte says how many segments to go back, and is 0 at the start of a blob. */
static void on_segment(struct settings *s, struct workspace *w)
{
	u64 distance = w->bytes[0];

	w->blob -= distance << s->segment_shift;
	if (!distance)
		ask_for(w, READ_BLOB, w->blob, s->blob_header_size);
	else if (distance != FREE_SEGMENT)
		ask_for(w, READ_SEGMENT, w->address - distance, 1);
}

/* Add a frame. Returns whether its caller is wanted. */
static bool add_java_frame(struct code_words *out, u64 owner, u32 version, u32 position)
{
	u64 place = owner & IS_INTERPRETED ? 0 : (u64)version << 32 | position;

	out->frames[ONCE(out->depth) % JAVA_FRAMES] = (struct java_frame){owner, version, position};
	/* runtime.py marks the application's frames under the same id. */
	return ++out->depth < JAVA_FRAMES && (STACKS || !is_app_code(owner ^ place << 8));
}

/* The innermost frame may be half built or half removed. Work out its size for the cases in which
 * the size that its blob declares does not hold. Each includes the return address. */
static void measure_innermost_frame(struct reader *r, struct workspace *w)
{
	u64 sp = r->regs[REG_SP], bp = r->regs[REG_BP];
	u64 code = user_u64(r, r->ip), top = user_u64(r, sp);

	/* An epilogue is: add rsp, N; pop rbp; cmp rsp, [r15 + poll]; ja slow; ret. */
	bool at_cmp = (code & 0x3fffff) == 0x273b49, at_ja = (code & 0xff00000000ffff) == 0xc300000000870f;

	w->size_in_epilogue = (u8)code == 0x5d ? 16 : at_cmp | at_ja | (u8)code == 0xc3 ? 8 : 0;
	w->size_in_prologue = is_java_code(r, top) ? 8 : top == bp ? 16 : 0;
	/* Most stubs declare no size. They keep a frame pointer, or have no frame. */
	w->size_of_stub = w->size_in_prologue ?: bp - sp < 256 ? bp - sp + 16 : 0;
}

/* Add the frame of a compiled method or a stub, and move to its caller. */
static void on_blob(struct reader *r, struct workspace *w, struct code_words *out)
{
	struct settings *s = r->settings;
	s64 words = FIELD(s32, w->bytes, s->frame_size_at);
	u64 ip = w->at.ip, size = words > 0 ? 8 * words : 0;

	if (w->at.sp == r->regs[REG_SP]) {
		/* The code starts at an address in JDK 17 and 21, and at an offset in 25. */
		u32 code = FIELD(u32, w->bytes, s->code_at) - (w->blob & s->code_is_address);

		if (w->size_in_epilogue || !size)
			size = w->size_in_epilogue ?: w->size_of_stub;
		else if ((s32)(ip - w->blob - code) < FIELD(s16, w->bytes, s->frame_complete_at))
			size = w->size_in_prologue ?: size;
		ip = w->access_ip;
	}
	w->at.sp += size;
	if (add_java_frame(out, w->blob, FIELD(u32, w->bytes, s->compile_id_at), ip - w->blob) && size)
		ask_for(w, size > 8 ? READ_BP_AND_IP : READ_IP, w->at.sp - 16, 16);
}

/* Use the memory that was asked for. Returns true if `w->at` now describes another frame. */
static bool take_step(struct reader *r, struct workspace *w, struct code_words *out)
{
	enum walk_step step = ONCE(w->step);

	w->step = WALK_ENDS;
	if (step == READ_SEGMENT) {
		on_segment(r->settings, w);
	} else if (step == READ_BLOB) {
		on_blob(r, w, out);
	} else if (step == READ_INTERPRETED) {
		/* A frame's bytecode pointer is saved only for a call. The current one is in r13. */
		u64 saved = w->frame.bytecode, current = w->at.sp == r->regs[REG_SP] ? r->regs[REG_R13] : saved;

		w->at = (struct anchor){w->frame.caller_sp, w->frame.return_address, w->frame.caller_bp};
		return add_java_frame(out, w->frame.method | IS_INTERPRETED, saved, current);
	} else if (step == READ_WRAPPER) {
		ask_for(w, READ_ANCHOR, w->words[0] + r->settings->wrapper_anchor_at, sizeof(w->anchor));
	} else if (step == READ_ANCHOR) {
		out->is_whole = !w->anchor.sp;
		/* A thread of the collector has no anchor, and other data in its place. */
		if (w->anchor.sp - w->at.sp - 1 >= LARGEST_JAVA_FRAME)
			return false;
		w->at = w->anchor;
		if (w->at.ip)
			return true;
		ask_for(w, READ_IP, w->at.sp - 16, 16);
	} else {
		w->at.ip = w->words[1];
		if (step == READ_BP_AND_IP)
			w->at.bp = w->words[0];
		return true;
	}
	return false;
}

/* Walk the Java frames. Each read of the process costs the verifier a walk of the page tables, so
 * this is a state machine with one read in each step. A compiled frame takes about four steps. */
static void read_code(struct reader *r, struct code_words *out)
{
	struct workspace *w = get_workspace();

	if (!w)
		return;
	w->at = (struct anchor){r->regs[REG_SP], r->ip, r->regs[REG_BP]};
	w->step = WALK_ENDS;
	/* If the access is not known yet, it was probably made by the previous instruction. */
	w->access_ip = r->sample_ip - (r->addr == NA && r->sample_ip == r->ip);
	if (is_java_code(r, r->ip)) {
		measure_innermost_frame(r, w);
		enter_frame(r, w);
	} else {
		out->in_native_code = true;
		ask_for(w, READ_ANCHOR, java_thread(r) + r->settings->anchor_at, sizeof(w->anchor));
	}
#pragma nounroll
	for (u32 i = 0; i < WALK_STEPS && ONCE(w->step) != WALK_ENDS; i++) {
		if (!read_user(r, ONCE(w->address), w->bytes, ONCE(w->size) % sizeof(w->bytes)))
			break;
		if (take_step(r, w, out))
			enter_frame(r, w);
	}
}

/* An object's class, from the first two words of its header. */
static u64 class_in_header(struct reader *r, u64 mark, u64 second)
{
	struct settings *s = r->settings;

	if (s->header_size == 16)
		return second;
	if (s->header_size == 12)
		return s->class_base + ((u64)(u32)second << s->class_shift);
	/* A compact header that the collector has overwritten points to the object's copy. */
	if (mark % 8 == 3 && mark - s->heap_start < s->heap_size)
		mark = user_u64(r, mark - 3);
	if (mark & COMPACT_UNUSED_BITS)
		return 0;
	return s->class_base + (mark >> COMPACT_CLASS_SHIFT << s->class_shift);
}

/* Describe the object that starts at an address. Returns false if no valid header is there. */
static bool read_object(struct reader *r, struct workspace *w, u64 start, struct object_words *out)
{
	struct settings *s = r->settings;
	u64 header[3];

	if (!read_user(r, start, header, sizeof(header)))
		return false;

	u64 klass = class_in_header(r, header[0], header[1]);

	/* Every class has java.lang.Object as the first of its primary supertypes. */
	if (!read_user(r, klass, w->klass, sizeof(w->klass)) ||
	    FIELD(u64, w->klass, s->first_supertype_at) != s->object_class)
		return false;

	/* An instance's size; or for an array, the size of its header and the log2 of an element's. */
	s32 helper = FIELD(s32, w->klass, s->layout_helper_at);
	u32 length = s->header_size == 12 ? header[1] >> 32 : s->header_size == 8 ? header[1] : header[2];

	out->start = start;
	out->size = helper < 0 ? (helper >> 16 & 0xff) + ((u64)length << (helper & 3)) : helper & ~7;
	out->klass = klass;
	out->statics_of = 0;
	/* A java.lang.Class is followed by the static fields of the class that it stands for. */
	if (klass == s->class_class) {
		out->size = 8ULL * user_u32(r, start + s->mirror_size_at);
		out->statics_of = user_u64(r, start + s->mirror_class_at);
	}
	return true;
}

/* Whether a header may be left over from a dead object. A thread's allocation buffer (TLAB) is not
 * cleared in advance, and a new object's class is written after its mark word. */
static bool is_being_allocated(struct reader *r, struct object_words *object)
{
	struct { u64 start, top, prefetched, end; } tlab;

	read_user(r, java_thread(r) + r->settings->tlab_at, &tlab, sizeof(tlab));
	if (object->start < tlab.start || object->start >= tlab.end + TLAB_PREFETCH)
		return false;
	return object->start + object->size > tlab.top ||
	       (r->addr - object->start < 8 && r->settings->header_size > 8 &&
		tlab.top - object->start <= 8 * SCANNED_WORDS);
}

static u64 decode_reference(struct settings *s, u64 value)
{
	return s->reference_base + ((u64)(u32)value << s->reference_shift);
}

/* Any register may point to the object, directly or as a compressed reference. */
static void list_registers(struct reader *r, struct workspace *w)
{
#pragma nounroll
	for (u32 i = 0; i < SCANNED_WORDS / 2; i++) {
		w->candidates[2 * i] = r->regs[i];
		w->candidates[2 * i + 1] = decode_reference(r->settings, r->regs[i]);
	}
}

/* List the words just before the address that look like the mark word of an unlocked object, or of
 * one that the collector has copied. */
static void list_mark_words(struct reader *r, struct workspace *w)
{
	struct settings *s = r->settings;
	u64 first = (r->addr & -8) - 8 * (SCANNED_WORDS - 1);

	read_user(r, first, w->words, sizeof(w->words));
#pragma nounroll
	for (u32 i = 0; i < SCANNED_WORDS; i++) {
		u64 word = w->words[i];
		u64 is_unlocked = mask_if_zero((word ^ 1) & s->fixed_mark_bits);
		u64 is_copied = mask_if_zero(~word & 3) & mask_if_less(word - s->heap_start, s->heap_size);

		w->candidates[i] = first + 8 * i & (is_unlocked | is_copied);
	}
}

/* The highest aligned candidate below `w->limit`, or 0. */
static u64 next_candidate(struct workspace *w)
{
	u64 best = 0, limit = ONCE(w->limit);

#pragma nounroll
	for (u32 i = 0; i < SCANNED_WORDS; i++) {
		u64 candidate = w->candidates[i];
		u64 is_better = mask_if_less(candidate, limit) & mask_if_less(best, candidate);

		best ^= (best ^ candidate) & is_better & mask_if_zero(candidate % 8);
	}
	return best;
}

/* A prefetch may aim at memory that holds only dead objects. */
static bool is_prefetch(struct reader *r)
{
	u32 code = user_u32(r, r->sample_ip);
	u16 opcode = (code & 0xf0) == 0x40 ? code >> 8 : code;

	return opcode == 0x0d0f || opcode == 0x180f;
}

/* If a load overwrites its own index, the timer substitutes the address of the loop's next access,
 * which can be in another array. A load with a scale of 4 is not of elements of another size. */
static bool is_other_array(struct reader *r, struct workspace *w)
{
	s32 helper = FIELD(s32, w->klass, r->settings->layout_helper_at);
	/* If the access is not known yet, look at the last four bytes of the previous instruction. */
	u32 code = user_u32(r, r->addr == NA ? r->ip - 4 : r->sample_ip);

	if ((code & 0xf8) == 0x40) /* a REX prefix for 32 bits */
		code >>= 8;
	/* mov r32, [base + index * 4 + displacement] */
	return (code & 0xc007ff) == 0x80048b && helper < 0 && (helper & 3) != 2;
}

/* Try the registers that point just below the address, which also finds the start of a large array.
 * If the access has overwritten its base register, look for a header in the preceding words. */
static void find_object(struct reader *r, struct object_words *out)
{
	struct workspace *w = get_workspace();
	struct settings *s = r->settings;

	if (!w || r->addr - s->heap_start >= s->heap_size)
		return;
	list_registers(r, w);
	ONCE(w->limit) = r->addr + 1;
#pragma nounroll
	for (int i = 0; i < 2 * TRIES; i++) {
		if (i == TRIES) {
			if (is_prefetch(r))
				break;
			list_mark_words(r, w);
			ONCE(w->limit) = r->addr + 1;
		}
		ONCE(w->limit) = next_candidate(w);

		u64 start = ONCE(w->limit);

		if (start >= s->heap_start && read_object(r, w, start, out) && r->addr - start < out->size) {
			if (is_being_allocated(r, out) || is_other_array(r, w))
				break;
			return;
		}
	}
	*out = (struct object_words){};
}

static void object_at_register(struct reader *r, u64 value, struct object_words *out)
{
	struct workspace *w = get_workspace();
	struct settings *s = r->settings;
	u64 start = value - s->heap_start < s->heap_size || value >> 32 ? value : decode_reference(s, value);

	if (w && start - s->heap_start < s->heap_size && start % 8 == 0 &&
	    read_object(r, w, start, out) && (is_being_allocated(r, out) || is_other_array(r, w)))
		*out = (struct object_words){};
}
