// A table-driven CRC. Each address comes from the load before, but the table fits the L1 cache.
include!("../driver.rs");

fn prepare() -> (Vec<u32>, Vec<u8>) {
    let entry = |byte| (0..8).fold(byte, |crc: u32, _| crc >> 1 ^ (crc & 1) * 0xedb88320);
    let mut random = Random::new();
    ((0..256).map(entry).collect(), (0..16 << 20).map(|_| random.next() as u8).collect())
}

#[inline(never)]
fn pass((table, data): &mut (Vec<u32>, Vec<u8>)) -> u64 {
    data.iter().fold(!0u32, |crc, &byte| table[usize::from(crc as u8 ^ byte)] ^ crc >> 8).into()
}
