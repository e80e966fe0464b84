// Limited by memory bandwidth. It uses every byte that it fetches, so no layout would be better.
include!("../driver.rs");

fn prepare() -> (Vec<u32>, Vec<u32>) {
    (vec![3; 24_000_000], vec![5; 24_000_000])
}

#[inline(never)]
fn pass((left, right): &mut (Vec<u32>, Vec<u32>)) -> u64 {
    let products = left.iter().zip(right.iter()).map(|(a, b)| a.wrapping_mul(*b));
    products.fold(0, u32::wrapping_add).into()
}
