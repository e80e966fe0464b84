/* Reads the Python frames of a sample, and finds the object that it accessed.
 *
 * runtimes/cpython/runtime.py declares the structs, and versions.py has the offsets that are the
 * same in every version. Those that differ are in r->settings.
 */

#define OWNED_BY_INTERPRETER 3 /* from 3.12: the first `owner` of a frame with no Python code */
#define FRAME_BYTES 104	       /* enough for the members that are read, in every version */

/* pymalloc keeps blocks of up to 512 bytes in aligned pools, each with blocks of one size. */
#define POOL_BYTES 16384
#define POOL_HEADER 48
#define SIZE_CLASSES 32
#define ALIGNMENT 16

#define MAX_FRAME_BYTES 160	/* a frame's header and its first locals */
#define STATIC_BYTES (1 << 20)	/* the interpreter's own data lies this close to `type` */
#define MAX_LENGTH (1ULL << 36) /* No container or string is longer. */

struct pool_header {
	u64 allocated, first_free, next, previous;
	u32 arena, size_class, next_offset, max_next_offset;
};

/* A PyObject, and the first words after its header. */
struct object {
	u64 refcount, type;
	u64 words[4];
};

/* The start of a PyTypeObject. */
struct type {
	u64 refcount, metatype, size, name, basic_size, item_size;
	u64 slots[(TP_FLAGS - TP_ITEMSIZE) / 8 - 1];
	u64 flags;
	u64 more_slots[(TP_DICTOFFSET - TP_FLAGS) / 8 - 1];
	u64 dict_offset;
};

/* Buffers that are too large for the stack. */
struct buffers {
	u8 frame[128 + 8];
	u64 innermost_frame;
	u64 names[3]; /* the pointers in a code object from co_filename on */
	u64 block_start[6];
	u64 header; /* the bytes of the block that precede its object */
	struct object object;
	struct type type;
	struct pool_header pool;
	u64 keys[5];
	u64 owned_keys; /* where to look for a dictionary's table */
	u64 block, block_size; /* the pymalloc block that holds the address, or zeros */
};

BPF_PERCPU_ARRAY(python_buffers, struct buffers, 1);

static struct buffers *buffers(void)
{
	u32 zero = 0;

	return python_buffers.lookup(&zero);
}

#define FRAME_MEMBER(type, b, offset) (*(type *)&(b)->frame[(offset) & (128 - sizeof(type))])

static u64 current_frame(struct reader *r)
{
	struct settings *settings = r->settings;
	u64 table = r->thread_pointer;

	if (settings->state_table)
		table = user_u64(r, table + settings->state_table);

	u64 state = user_u64(r, table + settings->state_offset);

	if (user_u64(r, state + settings->thread_id) != r->thread_pointer)
		return 0;

	u64 frame = user_u64(r, state + settings->thread_frame);

	if (settings->minor == 11 || settings->minor == 12)
		frame = user_u64(r, frame + settings->cframe_frame);
	return frame;
}

/* Append the frame in b->frame. Returns whether the frames outside it are needed too. */
static bool add_python_frame(struct reader *r, struct buffers *b, struct code_words *out)
{
	struct settings *settings = r->settings;
	u64 code = FRAME_MEMBER(u64, b, settings->frame_code) & ~7ULL; /* 3.14 tags the pointer. */
	u64 instruction = FRAME_MEMBER(u64, b, settings->frame_instruction);
	u8 kind = FRAME_MEMBER(u8, b, settings->frame_kind);
	u64 *names = b->names;

	if (settings->minor >= 12 && kind >= OWNED_BY_INTERPRETER) {
		out->frames[(ONCE(out->depth) - 1) % FRAMES].is_entry = true;
		return true;
	}
	if (!read_user(r, code + settings->co_filename, names, sizeof(b->names)))
		return false;

	struct python_frame *frame = &out->frames[ONCE(out->depth)++ % FRAMES];
	u64 fingerprint = (names[0] + 3 * names[1] + 5 * names[2]) * 0x9e3779b97f4a7c15ULL >> 48;

	frame->code = code;
	frame->fingerprint = fingerprint;
	if (settings->minor == 10) {
		frame->offset = 2 * instruction;
		frame->is_entry = true;
	} else {
		frame->offset = instruction - code - settings->co_code_adaptive;
		frame->is_entry = settings->minor == 11 && kind;
	}
	return STACKS || !is_app_code(code ^ fingerprint << 48);
}

static void read_code(struct reader *r, struct code_words *out)
{
	struct buffers *b = buffers();
	u64 frame = current_frame(r);

	if (!b)
		return;
	b->innermost_frame = frame;
#pragma nounroll
	for (int i = 0; i < FRAMES && frame; i++) {
		if (!read_user(r, frame, b->frame, FRAME_BYTES) || !add_python_frame(r, b, out))
			break;
		frame = FRAME_MEMBER(u64, b, r->settings->frame_previous);
	}
	out->is_cut = frame != 0;
}

/* Find the pymalloc block that holds an address. */
static void find_block(struct reader *r, struct buffers *b, u64 address)
{
	struct pool_header *pool = &b->pool;
	u64 start = address & -POOL_BYTES;

	b->block = b->block_size = 0;
	if (address - start < POOL_HEADER || !read_user(r, start, pool, sizeof(*pool)))
		return;

	u64 size = (pool->size_class + 1ULL) * ALIGNMENT;

	if (pool->size_class >= SIZE_CLASSES || pool->max_next_offset != POOL_BYTES - size)
		return;
	b->block = address - (address - start - POOL_HEADER) % size;
	b->block_size = size;
}

/* Whether two words could be a reference count and a type. From 3.14, the top 16 bits of the count
 * are flags. */
static bool could_be_object(u64 refcount, u64 type)
{
	return !(refcount << 16 >> 49) && type % 8 == 0 && type >= SMALL_PAGE;
}

/* Read b->type, and return whether a type is at `address`. The proof is that its own type is `type`
 * or a subclass of it. */
static bool read_type(struct reader *r, struct buffers *b, u64 address)
{
	read_user(r, address, &b->type, sizeof(b->type));
	if (b->type.basic_size - OBJECT_HEADER >= 1 << 16 || b->type.item_size >= 1 << 16)
		return false;
	return b->type.metatype == r->settings->type_type ||
	       user_u64(r, b->type.metatype + TP_FLAGS) & IS_TYPE;
}

/* The bytes that precede an object of b->type in its block. */
static u64 header_bytes(struct reader *r, struct buffers *b)
{
	u64 flags = b->type.flags;
	bool is_managed = r->settings->minor > 10 && flags & (MANAGED_DICT | MANAGED_WEAKREF);

	return (flags & HAVE_GC ? GC_HEADER : 0) + (is_managed ? 16 : 0);
}

/* The size of b->object, or less if that cannot be told. */
static u64 object_bytes(struct reader *r, struct buffers *b)
{
	u64 flags = b->type.flags, length = b->object.words[0] % MAX_LENGTH;

	if (flags & IS_STR && !(flags & HEAP_TYPE)) {
		u64 state = b->object.words[2];

		if (state & 1 << 6)
			return r->settings->ascii_header + length;
		return r->settings->compact_header + (state & 1 << 5 ? length * (state >> 2 & 7) : 0);
	}
	if (flags & IS_INT)
		return 28;
	return b->type.basic_size + (flags & (IS_TUPLE | IS_BYTES) ? length * b->type.item_size : 0);
}

/* Report memory that b->object owns, if it holds `address`. */
static bool report(struct buffers *b, struct object_words *out, u64 address, u64 storage, u64 start,
		   u64 size)
{
	if (address - start >= size || !start)
		return false;
	out->start = start;
	out->size = size;
	out->storage = storage;
	if (storage == STORAGE_OBJECT || storage == STORAGE_VALUES) {
		out->type = b->object.type;
		out->name = b->type.name;
	}
	return true;
}

/* An object starts 0, 16 or 32 bytes into its block, depending on the headers that its type has. */
static bool find_in_block(struct reader *r, struct buffers *b, u64 address, struct object_words *out)
{
	u64 block = ONCE(b->block);

	if (!block || block == b->pool.first_free)
		return false;

	u64 *words = b->block_start, header = NA;

	read_user(r, block, words, sizeof(b->block_start));
	/* Take the first candidate that has references, or else the last, which is being freed. */
	b->object.refcount = 0;
#pragma unroll
	for (int at = 0; at <= 4; at += 2) {
		if (!ONCE(b->object.refcount) && 8 * at < b->block_size &&
		    could_be_object(words[at], words[at + 1])) {
			header = 8 * at;
			b->object.refcount = words[at];
			b->object.type = words[at + 1];
		}
	}
	ONCE(b->header) = header;
	/* A free block keeps its last object, but starts with a link to the next free block. */
	if (header == NA || (!b->object.refcount && (!header || (words[0] ^ block) < POOL_BYTES)))
		return false;
	return read_type(r, b, b->object.type) && header_bytes(r, b) == ONCE(b->header) &&
	       report(b, out, address, STORAGE_OBJECT, block, b->block_size);
}

/* A dictionary's table has no type, but a header whose sizes must agree with each other. */
static bool find_in_dict_table(struct reader *r, struct buffers *b, u64 keys, u64 address,
			       struct object_words *out)
{
	u64 *words = b->keys, slots, header, index_bytes, entry_bytes, usable, used;

	if (keys > address || !read_user(r, keys, words, sizeof(b->keys)) || words[0] - 1 >= 1ULL << 32)
		return false;
	if (r->settings->minor == 10) {
		slots = words[1];
		header = 40;
		index_bytes = slots * (slots <= 0x80 ? 1 : slots <= 0x8000 ? 2 : 4);
		entry_bytes = 24;
		usable = words[3];
		used = words[4];
		if (slots & (slots - 1) || words[2] < SMALL_PAGE) /* The latter is a function. */
			return false;
	} else {
		u8 log2_slots = words[1], log2_index_bytes = words[1] >> 8, kind = words[1] >> 16;

		slots = 1ULL << (log2_slots & 31);
		header = 32;
		index_bytes = slots * (slots <= 0x80 ? 1 : slots <= 0x8000 ? 2 : 4);
		entry_bytes = kind ? 16 : 24;
		usable = words[2];
		used = words[3];
		if (log2_slots > 31 || kind > 2 || 1ULL << (log2_index_bytes & 63) != index_bytes)
			return false;
	}

	u64 capacity = 2 * slots / 3, entries = keys + header + index_bytes;

	if (slots < 8 || slots >> 32 || usable > capacity || used > capacity - usable || !(usable | used))
		return false;
	return report(b, out, address, STORAGE_DICT_INDEX, keys, entries - keys) ||
	       report(b, out, address, STORAGE_DICT_ENTRIES, entries, capacity * entry_bytes);
}

/* The array that holds the attributes of b->object, up to 3.12. Later it is part of the object. */
static u64 attribute_values(struct reader *r, struct buffers *b, u64 object)
{
	u64 minor = r->settings->minor, type = b->object.type;

	if (minor > 12 || !(b->type.flags & HEAP_TYPE))
		return 0;
	if (minor == 10) {
		u64 offset = b->type.dict_offset;

		if (offset - 1 >= b->type.basic_size)
			return 0;

		u64 dict = user_u64(r, object + offset), keys = user_u64(r, dict + MA_KEYS);

		if (keys != user_u64(r, type + r->settings->ht_cached_keys))
			return 0;
		return user_u64(r, dict + MA_VALUES);
	}
	if (!(b->type.flags & MANAGED_DICT))
		return 0;

	u64 word = user_u64(r, object - (minor == 11 ? 32 : 24));

	/* In 3.12 this is either a dictionary or, with its low bit set, the byte before the values. */
	return minor == 11 ? word : word & 1 ? word + 1 : 0;
}

/* Find `address` in the object at `object`, or in memory that the object owns. */
static bool find_by_owner(struct reader *r, struct buffers *b, u64 object, u64 address,
			  struct object_words *out)
{
	read_user(r, object, &b->object, sizeof(b->object));
	if (!b->object.refcount || !could_be_object(b->object.refcount, b->object.type) ||
	    !read_type(r, b, b->object.type))
		return false;

	u64 header = header_bytes(r, b), type = b->object.type, *words = b->object.words;

	if (report(b, out, address, STORAGE_OBJECT, object - header, header + object_bytes(r, b)))
		return true;
	if (b->type.flags & IS_LIST)
		return report(b, out, address, STORAGE_LIST_ITEMS, words[1], words[2] % MAX_LENGTH * 8);
	if (type == r->settings->set_type || type == r->settings->frozenset_type)
		return report(b, out, address, STORAGE_SET_TABLE, words[3], (words[2] % MAX_LENGTH + 1) * 16);
	if (b->type.flags & IS_DICT) {
		b->owned_keys = words[2];
		return false;
	}

	/* Only its block tells where an array of values ends. */
	u64 values = attribute_values(r, b, object), used = values - b->block;

	return used < b->block_size &&
	       report(b, out, address, STORAGE_VALUES, values, b->block_size - used);
}

static bool is_near(u64 one, u64 other, u64 distance)
{
	return one - other + distance < 2 * distance;
}

/* Whether an address is on the C stack or, from 3.11, on the stack of Python frames. */
static bool is_on_stack(struct reader *r, struct buffers *b, u64 address)
{
	return is_near(address, r->regs[REG_SP], 4 * SMALL_PAGE) ||
	       (r->settings->minor > 10 && address - b->innermost_frame < MAX_FRAME_BYTES);
}

/* Whether a register's value is worth the page walks that it takes to look at it. Containers are
 * aligned and are not static, and nor is the memory that they own. */
static bool may_lead_to(struct reader *r, struct buffers *b, u64 value, u64 address)
{
	u64 statics = r->settings->type_type;

	if (address - value < SMALL_PAGE)
		return value % 8 == 0;
	if (value % ALIGNMENT || value >> 47 || is_on_stack(r, b, value))
		return false;
	return value >= STATIC_BYTES && !is_near(value, statics, STATIC_BYTES) &&
	       !is_near(address, statics, STATIC_BYTES);
}

/* Most objects are in pymalloc's blocks, so the address leads to them. For other memory, such as a
 * list's items, the code that accesses it usually has its owner in a register. */
static void find_object(struct reader *r, struct object_words *out)
{
	struct buffers *b = buffers();
	u64 address = r->addr;

	if (!b || is_on_stack(r, b, address))
		return;
	find_block(r, b, address);
	if (find_in_block(r, b, address, out))
		return;
#pragma nounroll
	for (u32 i = 0; i <= REG_ORIG_RAX; i++) {
		/* In 3.14, the lowest bit marks a borrowed reference. */
		u64 value = (i < REG_ORIG_RAX ? r->regs[i % 32] : ONCE(b->block)) & ~1ULL;

		if (!may_lead_to(r, b, value, address))
			continue;
		ONCE(b->owned_keys) = value;
		if (find_by_owner(r, b, value, address, out) ||
		    find_in_dict_table(r, b, ONCE(b->owned_keys), address, out))
			return;
	}
}

static void object_at_register(struct reader *r, u64 value, struct object_words *out)
{
	struct buffers *b = buffers();

	if (b) {
		find_block(r, b, value);
		find_in_block(r, b, value, out);
	}
}
