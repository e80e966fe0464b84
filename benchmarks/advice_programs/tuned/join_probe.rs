// Joins sales to a large table of customers, and scores each sale by its customer's tier.
include!("../driver.rs");

struct Tables {
    tiers: Vec<u32>,
    sales: Vec<u32>,
}

fn prepare() -> Tables {
    let mut random = Random::new();
    let tiers: Vec<u32> = (0..48_000_000).map(|_| random.next() as u32).collect();
    let sales = (0..1_000_000).map(|_| (random.next() % 48_000_000) as u32).collect();
    Tables { tiers, sales }
}

#[inline(never)]
fn score(tier: u32) -> u64 {
    let (mut value, mut steps) = (tier % 64 + 1, 0);
    while value > 1 && steps < 12 {
        value = if value % 2 == 0 { value / 2 } else { 3 * value + 1 };
        steps += 1;
    }
    steps
}

#[inline(never)]
fn pass(tables: &mut Tables) -> u64 {
    let mut total = 0;
    for (_position, &customer) in tables.sales.iter().enumerate() {
        #[cfg(after)]
        if let Some(&later) = tables.sales.get(_position + 12) {
            use std::arch::x86_64::{_mm_prefetch, _MM_HINT_T0};
            unsafe { _mm_prefetch(tables.tiers.as_ptr().add(later as usize).cast(), _MM_HINT_T0) };
        }
        total += score(tables.tiers[customer as usize]); // expect: missing_prefetch
    }
    total
}
