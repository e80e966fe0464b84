/* Finds the VMA, and so the file, that holds a user address, by searching the task's maple tree.
 *
 * No state is kept for a process, so the answer is correct straight after a fork, exec or dlopen.
 * The tree is read without its lock and may change meanwhile. A result is therefore accepted only
 * if it is a VMA of this address space that contains the address.
 *
 * This runs for every frame of a stack, and the verifier allows 8,192 branches along one path
 * through a program. So here and in unwind.c, some conditions are computed as bit masks.
 */

#define VM_EXEC 4
#define TREE_LEVELS 6
#define NODE_SIZE 256 /* A pointer to a node has the node's type in its low bits. */
#define NODE_TYPE(pointer) ((pointer) >> 3 & 15)
#define NODE_LEAF 1
#define NODE_ARANGE 3

/* Reads a word of a node. The barrier stops the compiler from turning the sum that gave `index`
 * into an OR, whose bounds the verifier of Linux 6.1 loses. */
static u64 node_word(u64 *words, u64 index)
{
	asm volatile("" : "+r"(index));
	return words[index % (NODE_SIZE / 8)];
}

/* Returns the vm_area_struct that seems to hold an address, or 0. `words` is a buffer for a node. */
static u64 search_maple_tree(struct control *control, u64 *words, u64 mm, u64 address)
{
	u64 entry = read_kernel_u64(mm + OFFSET(mm_struct, mm_mt) + OFFSET(maple_tree, ma_root));

#pragma nounroll
	for (int level = 0; level < TREE_LEVELS; level++) {
		u64 node = ram_or_null(control, entry & -NODE_SIZE), type = NODE_TYPE(entry), slot = 0;
		u64 first_pivot = OFFSET(maple_range_64, pivot) / 8;
		u64 is_arange = mask_if_less(type ^ NODE_ARANGE, 1);

		bpf_probe_read_kernel(words, NODE_SIZE, (void *)node);
		/* A binary search counts the pivots below the address. An unused pivot is 0, which the
		 * subtraction makes huge. An arange node has fewer pivots, and the kernel pointers
		 * that follow them are huge too. */
#pragma unroll
		for (int step = 8; step; step /= 2)
			slot += step & mask_if_less((node_word(words, first_pivot + slot + step - 1) - 1) / SMALL_PAGE,
						  address / SMALL_PAGE);
		slot += OFFSET(maple_arange_64, slot) / 8 & is_arange;
		slot += OFFSET(maple_range_64, slot) / 8 & ~is_arange;
		entry = node_word(words, slot);
		if (__builtin_expect(type == NODE_LEAF, 1))
			return ram_or_null(control, entry);
	}
	return 0;
}

/* Identifies a file's contents. The key changes if the file is written or its inode is reused. */
static u64 file_key(u64 inode)
{
	u64 key = hash_combine(read_kernel_u64(inode + OFFSET(inode, i_sb)), read_kernel_u64(inode + OFFSET(inode, i_ino)));

	key = hash_combine(key, read_kernel_u32(inode + OFFSET(inode, i_generation)));
	key = hash_combine(key, read_kernel_u64(inode + MTIME_SECONDS));
	return hash_combine(key, read_kernel_u32(inode + MTIME_NANOSECONDS));
}

/* Describes the VMA that holds an address. Returns false if there is none. */
static bool find_vma(struct control *control, struct vma_info *found, u64 *words, u64 address)
{
	u64 mm = read_kernel_u64(bpf_get_current_task() + OFFSET(task_struct, mm));
	u64 vma = search_maple_tree(control, words, mm, address);

	if (read_kernel_u64(vma + OFFSET(vm_area_struct, vm_mm)) != mm)
		return false;
	found->start = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_start));
	found->size = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_end)) - found->start;
	if (address - found->start >= found->size)
		return false;
	found->is_code = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_flags)) & VM_EXEC;

	u64 file = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_file));

	if (file) {
		u64 inode = read_kernel_u64(ram_or_null(control, file) + OFFSET(file, f_inode));

		found->key = file_key(ram_or_null(control, inode));
		found->offset = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_pgoff)) * SMALL_PAGE;
	} else {
		/* This is 0 for anonymous memory, and a constant for special mappings such as the vdso. */
		found->key = read_kernel_u64(vma + OFFSET(vm_area_struct, vm_private_data));
		found->offset = 0;
	}
	return true;
}
