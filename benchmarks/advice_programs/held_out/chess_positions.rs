// Scores a list of stored chess positions, by visiting each piece that is on the board.
include!("../driver.rs");

struct Study {
    boards: Vec<u64>,
    wanted: Vec<u32>,
}

fn prepare() -> Study {
    let mut random = Random::new();
    let boards: Vec<u64> = (0..24_000_000).map(|_| random.next()).collect();
    let wanted = (0..400_000).map(|_| (random.next() % boards.len() as u64) as u32).collect();
    Study { boards, wanted }
}

fn centrality(mut pieces: u64) -> u64 {
    let mut score = 0;
    while pieces != 0 {
        let square = pieces.trailing_zeros();
        let (file, rank) = (square % 8, square / 8);
        score += u64::from(file * (7 - file) + rank * (7 - rank));
        pieces &= pieces - 1;
    }
    score
}

#[inline(never)]
fn pass(study: &mut Study) -> u64 {
    let mut total = 0;
    for (_n, &id) in study.wanted.iter().enumerate() {
        #[cfg(after)]
        if let Some(&later) = study.wanted.get(_n + 6) {
            use std::arch::x86_64::{_mm_prefetch, _MM_HINT_T0};
            let board: *const u64 = &study.boards[later as usize];
            unsafe { _mm_prefetch(board.cast(), _MM_HINT_T0) };
        }
        total += centrality(study.boards[id as usize]); // expect: missing_prefetch
    }
    total
}
