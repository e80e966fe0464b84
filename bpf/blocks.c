/* The table of live blocks, and the search for the one that holds an address.
 *
 * A block's level is the largest power of two in its size. Memory is cut into cells of that many
 * bytes, and the block is kept under the cell in which it starts: no two of one level can share
 * it. A block that holds an address then starts in that address's cell, or in one of the two
 * before, at one of the levels that the process has used.
 *
 * A forked child gets no copy of its parent's blocks. It looks through its own layer into those
 * of its ancestors, as they were at the fork. So each layer has a second shelf, for the freed
 * blocks that a child may still own, and for the inherited ones that this process has freed.
 */

#define SMALLEST_LEVEL 8
#define SEARCH_STEPS 80
#define LIVE_SHELF(space) (2 * (space))
#define FREED_SHELF(space) (2 * (space) + 1)

BPF_F_TABLE("hash", struct block_key, struct block, blocks, MAX_BLOCKS, BPF_F_NO_PREALLOC);
BPF_HASH(processes, u64, struct process, MAX_PROCESSES);
SHARED_ARRAY(block_answers, struct block, 1);
SHARED_ARRAY(probe_counts, struct probe_counts, CPU_LIMIT);

/* A uprobe's program stays on its CPU, but another may preempt it. */
#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), amount))

static struct probe_counts *own_probe_counts(void)
{
	u32 cpu = bpf_get_smp_processor_id();

	return probe_counts.lookup(&cpu);
}

static u64 level_of(u64 size)
{
	return power_of_two(size | SMALLEST_LEVEL);
}

/* A cell is named by its middle, which tells its level too. */
static u64 cell_of(u64 address, u64 level)
{
	return address & -level | level / 2;
}

struct search {
	u64 address;
	u64 is_start;	    /* whether only a block that starts at the address will do */
	u64 shelf;	    /* where `found` is */
	struct block found; /* its size is 0 if there is none */
};

static void search_level(struct search *search, u64 shelf, u64 level, u64 until)
{
	struct block_key key = {shelf, cell_of(search->address, level)};
	struct block *block = NULL;

#pragma unroll
	for (int back = 0; back < 3; back++, key.cell -= level) {
		block = blocks.lookup(&key);
		if (block && search->address - block->start < block->size)
			break;
		block = NULL;
		if (search->is_start)
			break;
	}
	if (!block || block->born > until || block->born < search->found.born)
		return;
	__builtin_memcpy(&search->found, block, sizeof(*block));
	search->shelf = shelf;
}

/* Where blocks overlap the newest wins: it was carved from the other, or outlived its free. */
static bool find_block(struct process *process, struct search *search)
{
	/* The verifier cannot know this 0, so it checks each step once and not for each shelf. */
	u64 turn = ONCE(process->zero), levels = process->layers[0].levels, until = NA;

	__builtin_memset(&search->found, 0, sizeof(search->found));
	search->found.size = ONCE(process->zero); /* Each is read anew, or a test of one would */
	search->found.born = ONCE(process->zero); /* tell the verifier the others. */
	search->shelf = ONCE(process->zero);
#pragma nounroll
	for (int step = 0; step < SEARCH_STEPS; step++) {
		struct layer *layer = &process->layers[turn / 2 % MAX_LAYERS];
		u64 level = levels & -levels;

		until = layer->until;
		search_level(search, LIVE_SHELF(layer->space) + turn % 2, level, until);
		levels ^= level;
		/* Only a large block can be what is left of a mapping that went unseen. */
		if (search->found.size && (!levels || level < SMALL_PAGE))
			break;
		if (levels)
			continue;
		if (++turn >= process->shelves)
			break;
		levels = process->layers[turn / 2 % MAX_LAYERS].levels;
	}
	/* Another thread may have freed the entry, and a third reused it, while we copied. */
	if (search->address - search->found.start >= search->found.size)
		return false;
	if (search->is_start && search->found.start != search->address)
		return false;
	return search->found.freed == NA || search->found.freed > until;
}

static bool block_at(u64 pid, struct search *search)
{
	struct process *process = processes.lookup(&pid);

	return process && process->stage == WATCHED && find_block(process, search);
}

static void read_block(struct sample *s)
{
	struct search search = {.address = s->addr};
	struct probe_counts *counts = own_probe_counts();

	if (s->addr == NA || !counts)
		return;
	ADD(counts->samples_with_address, 1);
	if (block_at(s->pid, &search)) {
		s->alloc_origin = search.found.origin;
		s->alloc_size = search.found.size;
	} else {
		ADD(counts->samples_without_block, 1);
	}
}

/* Python runs this with a pid and an address, for a sample whose address it found itself. */
int on_block_question(void *ctx)
{
	u32 zero = 0;
	struct block *answer = block_answers.lookup(&zero);
	struct search search = {.address = CTX_FIELD(ctx, 8)};

	if (!block_at(CTX_FIELD(ctx, 0), &search) || !answer)
		return 0;
	__builtin_memcpy(answer, &search.found, sizeof(*answer));
	return 1;
}
