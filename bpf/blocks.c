/* The table of live heap blocks and mappings, and the search for the one that holds an address.
 *
 * BPF has no interval tree, so the table is a hash map with a grid for each size class. A block's
 * size class is the largest power of two in its size. For each class, memory is divided into cells
 * of that many bytes, and a block is keyed by the cell in which it starts. Two blocks of one class
 * cannot start in the same cell. A block that contains an address starts in the cell of that
 * address or in one of the two before it, so a search takes three lookups for each class in use.
 *
 * A forked child gets no copy of its parent's blocks. Each process has a stack of layers instead:
 * its own, and then those of its ancestors as they were at the fork. A layer has two partitions of
 * the table. One holds its live blocks. The other holds tombstones, for freed blocks that a child
 * may still own and for inherited blocks that this process has freed.
 */

#define SMALLEST_SIZE_CLASS 8
#define SEARCH_STEPS 80
#define LIVE_PARTITION(space) (2 * (space))
#define FREED_PARTITION(space) (2 * (space) + 1)

BPF_F_TABLE("hash", struct block_key, struct block, blocks, MAX_BLOCKS, BPF_F_NO_PREALLOC);
BPF_HASH(processes, u64, struct process, MAX_PROCESSES);
BPF_HASH(probed_code, u64, struct probed_code, MAX_PROCESSES); /* Only Python writes this. */
SHARED_ARRAY(block_answers, struct block, 1);
SHARED_ARRAY(probe_counts, struct probe_counts, CPU_LIMIT);

/* A uprobe's program stays on its CPU, but another can preempt it, so per-CPU adds are atomic. */
#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), amount))

static struct probe_counts *this_cpu_probe_counts(void)
{
	u32 cpu = bpf_get_smp_processor_id();

	return probe_counts.lookup(&cpu);
}

static u64 size_class_of(u64 size)
{
	return power_of_two(size | SMALLEST_SIZE_CLASS);
}

/* A cell is identified by the address of its middle, whose lowest set bit gives its class too. */
static u64 cell_of(u64 address, u64 size_class)
{
	return address & -size_class | size_class / 2;
}

struct block_search {
	u64 address;
	u64 exact;	    /* whether the block must start at the address */
	u64 partition;	    /* the one that holds `found` */
	struct block found; /* Its size is 0 if there is none. */
};

/* Searches one size class of one partition, for a block that was allocated by the time `until`. */
static void search_size_class(struct block_search *search, u64 partition, u64 size_class, u64 until)
{
	struct block_key key = {partition, cell_of(search->address, size_class)};
	struct block *block = NULL;

#pragma unroll
	for (int back = 0; back < 3; back++, key.cell -= size_class) {
		block = blocks.lookup(&key);
		if (block && search->address - block->start < block->size)
			break;
		block = NULL;
		if (search->exact)
			break;
	}
	if (!block || block->allocated_at > until || block->allocated_at < search->found.allocated_at)
		return;
	__builtin_memcpy(&search->found, block, sizeof(*block));
	search->partition = partition;
}

/* Searches the partitions in turn, each from its smallest class up. Where blocks overlap, the
 * newest wins: either it was carved out of the other, or the other's release went unseen. */
static bool find_block(struct process *process, struct block_search *search)
{
	/* The verifier cannot know that `zero` is 0, so it checks each step once and not once for
	 * each partition. Each use reloads it, or a test of one copy would reveal the others. */
	u64 index = ONCE(process->zero), classes = process->layers[0].size_classes, until = NA;

	__builtin_memset(&search->found, 0, sizeof(search->found));
	search->found.size = ONCE(process->zero);
	search->found.allocated_at = ONCE(process->zero);
	search->partition = ONCE(process->zero);
#pragma nounroll
	for (int step = 0; step < SEARCH_STEPS; step++) {
		struct layer *layer = &process->layers[index / 2 % MAX_LAYERS];
		u64 size_class = classes & -classes;

		until = layer->until;
		search_size_class(search, LIVE_PARTITION(layer->space) + index % 2, size_class, until);
		classes ^= size_class;
		/* Only a large block can be the stale remainder of a mapping, so a small one is final. */
		if (search->found.size && (!classes || size_class < SMALL_PAGE))
			break;
		if (classes)
			continue;
		if (++index >= process->partitions)
			break;
		classes = process->layers[index / 2 % MAX_LAYERS].size_classes;
	}
	/* The entry may have been deleted and reused while it was being copied, so check it again. */
	if (search->address - search->found.start >= search->found.size)
		return false;
	if (search->exact && search->found.start != search->address)
		return false;
	return search->found.freed_at == NA || search->found.freed_at > until;
}

/* Finds the block at an address, unless it may have been released without a probe seeing that. */
static bool find_trusted_block(u64 pid, struct block_search *search)
{
	struct process *process = processes.lookup(&pid);

	if (!process || process->stage != STAGE_TRACKED || !find_block(process, search))
		return false;

	struct probed_code *code = probed_code.lookup(&pid);
	u64 family = search->found.family;

	if (code && code->untracked_families & family)
		return false;
	return !(family & FAMILY_ARENA) || search->found.allocated_at > process->arena_freed_at;
}

/* Sets the fields of a sample that describe its block. */
static void read_block(struct sample *s)
{
	struct block_search search = {.address = s->addr};
	struct probe_counts *counts = this_cpu_probe_counts();

	if (s->addr == NA || !counts)
		return;
	ADD(counts->samples_with_address, 1);
	if (find_trusted_block(s->pid, &search)) {
		s->alloc_origin = search.found.origin;
		s->alloc_size = search.found.size;
	} else {
		ADD(counts->samples_without_block, 1);
	}
}

/* Python runs this with a pid and an address, for a sample whose address it computed itself. */
int look_up_block(void *ctx)
{
	u32 zero = 0;
	struct block *answer = block_answers.lookup(&zero);
	struct block_search search = {.address = CTX_FIELD(ctx, 8)};

	if (!find_trusted_block(CTX_FIELD(ctx, 0), &search) || !answer)
		return 0;
	__builtin_memcpy(answer, &search.found, sizeof(*answer));
	return 1;
}
