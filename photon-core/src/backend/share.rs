//! Sharing one queue among peers, any of which may stop and keep what it has taken.

/// Whether a peer that holds `held` entries may take another, when `used` of all `size` are taken.
///
/// The last quarter goes only to peers that hold none, and of the rest a peer gets half of what the
/// others leave. So it takes more than `size / 4` silent peers to keep a healthy one out.
#[inline]
pub fn admits(size: usize, used: usize, held: usize) -> bool {
    if held == 0 { used < size } else { used + held < size - size / 4 }
}

#[cfg(test)]
mod tests {
    use super::admits;

    /// What each of a row of silent peers gets, until the queue is full.
    fn shares(size: usize) -> Vec<usize> {
        let mut used = 0;
        let take = || {
            let held = (0..).take_while(|&held| admits(size, used + held, held)).count();
            used += held;
            Some(held).filter(|&held| held > 0)
        };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn silent_peers_leave_room_until_they_outnumber_a_quarter_of_the_queue() {
        assert_eq!(shares(256)[..4], [96, 48, 24, 12]);
        for size in 1..600 {
            let shares = shares(size);
            assert!(shares.len() > size / 4 && shares.iter().sum::<usize>() == size, "{size}");
        }
    }
}
