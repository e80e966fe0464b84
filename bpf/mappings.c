/* Which file a code address is in, by the kernel's own tree of the task's mappings.
 *
 * Nothing is kept for a process, so the answer is right at once after a fork, an exec or a dlopen.
 * The tree is read without its lock. What it leads to is believed only if it is a mapping of this
 * address space that holds the address.
 *
 * This runs for each frame of a stack, and the verifier allows 8,192 branches on the way through all
 * of them. So here and in unwind.c, some choices are made with masks.
 */

#define VM_EXEC 4
#define TREE_LEVELS 6
#define NODE_SIZE 256 /* A pointer to a node has the node's type in its low bits. */
#define NODE_TYPE(pointer) ((pointer) >> 3 & 15)
#define NODE_LEAF 1
#define NODE_WITH_GAPS 3

/* All ones if `a` is less than `b`, which is under 2**63; otherwise 0. */
static u64 mask_if_less(u64 a, u64 b)
{
	s64 difference = (a - b) & ~a;

	asm volatile("" : "+r"(difference)); /* or the compiler makes a branch of it */
	difference >>= 63;
	asm volatile("" : "+r"(difference));
	return difference;
}

/* The address if it is in the kernel's direct map of RAM; otherwise 0, where a read fails. What is
 * freed under us holds anything, and devices are mapped beyond the direct map. */
static u64 if_in_ram(struct control *control, u64 address)
{
	return address & mask_if_less(address - control->direct_map, control->memory_end);
}

/* A word of a node. The verifier of 6.1 loses the bounds of a sum that the compiler makes an OR. */
static u64 word_of(u64 *words, u64 index)
{
	asm volatile("" : "+r"(index));
	return words[index % (NODE_SIZE / 8)];
}

/* The vm_area_struct that seems to hold an address, or 0. `words` is room for a node. */
static u64 search_tree(struct control *control, u64 *words, u64 mm, u64 address)
{
	u64 entry = read_kernel_u64(mm + OFFSET(mm_struct, mm_mt) + OFFSET(maple_tree, ma_root));

#pragma nounroll
	for (int level = 0; level < TREE_LEVELS; level++) {
		u64 node = if_in_ram(control, entry & -NODE_SIZE), type = NODE_TYPE(entry), at = 0;
		u64 first_pivot = OFFSET(maple_range_64, pivot) / 8;
		u64 has_gaps = mask_if_less(type ^ NODE_WITH_GAPS, 1);

		bpf_probe_read_kernel(words, NODE_SIZE, (void *)node);
		/* Count the ranges that end below the address. An unused pivot is 0, and does not. A
		 * node with gaps has fewer pivots, and the slots after them do not either. */
#pragma unroll
		for (int step = 8; step; step /= 2)
			at += step & mask_if_less((word_of(words, first_pivot + at + step - 1) - 1) / SMALL_PAGE,
						  address / SMALL_PAGE);
		at += OFFSET(maple_arange_64, slot) / 8 & has_gaps;
		at += OFFSET(maple_range_64, slot) / 8 & ~has_gaps;
		entry = word_of(words, at);
		if (__builtin_expect(type == NODE_LEAF, 1))
			return if_in_ram(control, entry);
	}
	return 0;
}

/* A number for a file's contents. It changes if the inode is written to or used again. */
static u64 file_key(u64 inode)
{
	u64 key = hash_combine(read_kernel_u64(inode + OFFSET(inode, i_sb)), read_kernel_u64(inode + OFFSET(inode, i_ino)));

	key = hash_combine(key, read_kernel_u32(inode + OFFSET(inode, i_generation)));
	key = hash_combine(key, read_kernel_u64(inode + MTIME_SECONDS));
	return hash_combine(key, read_kernel_u32(inode + MTIME_NANOSECONDS));
}

/* Returns false if no mapping holds the address. */
static bool find_mapping(struct control *control, struct mapping *found, u64 *words, u64 address)
{
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));
	u64 area = search_tree(control, words, mm, address);

	if (read_kernel_u64(area + OFFSET(vm_area_struct, vm_mm)) != mm)
		return false;
	found->start = read_kernel_u64(area + OFFSET(vm_area_struct, vm_start));
	found->size = read_kernel_u64(area + OFFSET(vm_area_struct, vm_end)) - found->start;
	if (address - found->start >= found->size)
		return false;
	found->is_code = read_kernel_u64(area + OFFSET(vm_area_struct, vm_flags)) & VM_EXEC;

	u64 file = read_kernel_u64(area + OFFSET(vm_area_struct, vm_file));

	if (file) {
		u64 inode = read_kernel_u64(if_in_ram(control, file) + OFFSET(file, f_inode));

		found->key = file_key(if_in_ram(control, inode));
		found->offset = read_kernel_u64(area + OFFSET(vm_area_struct, vm_pgoff)) * SMALL_PAGE;
	} else {
		/* This is 0 for anonymous memory, and a constant for the vdso and its like. */
		found->key = read_kernel_u64(area + OFFSET(vm_area_struct, vm_private_data));
		found->offset = 0;
	}
	return true;
}
