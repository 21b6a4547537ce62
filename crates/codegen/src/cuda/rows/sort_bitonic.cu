// GROUP threads sort one part, with ITEMS entries each. The host defines THREADS, GROUP and ITEMS.

KERNEL(THREADS, 1) {
  __shared__ Entry scratch[GROUP > 32 ? GROUP * ITEMS : 1];
  const Part part = part_at(p, blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP);
  pdl_trigger();
  pdl_wait();
  Entry entries[ITEMS];
  load_entries<GROUP>(p, part, 0, entries);
  sort_group<GROUP>(entries, scratch);
  store_entries(p, part, threadIdx.x % GROUP * ITEMS, entries);
}
