//! What may be done to this process's memory. Finding that out touches no page of a long range.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use photon_core::{Result, error};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{Advice, MsyncFlags, madvise, msync};

use crate::{lock, os_error};

/// `PROCMAP_QUERY` of Linux 6.11, which describes the mapping at an address.
const QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
/// Up to this length, faulting the pages in is faster than reading the list of mappings.
const SHORT: usize = 256 << 10;
/// A line of that list has its range and its rights within so many bytes.
const LINE_START: usize = 40;

/// `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    wanted: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    rest: [u64; 7],
}

/// Where a mapping ends, and its rights.
type Mapping = (u64, u64);

/// The kernel's list of this process's mappings, if `/proc` is there.
pub struct MemoryMap(Option<(Arc<File>, Mutex<Text>)>);

/// Reading it allocates nothing, since an allocator's hook may register memory.
struct Text {
    lines: BufReader<Arc<File>>,
    line: Vec<u8>,
}

impl MemoryMap {
    /// Takes one descriptor.
    pub fn open() -> Result<Self> {
        let file = match File::open("/proc/self/maps").map_err(|error| Errno::from_io_error(&error))
        {
            Ok(file) => Arc::new(file),
            Err(Some(errno @ (Errno::MFILE | Errno::NFILE))) => {
                return Err(os_error("open /proc/self/maps", errno));
            }
            Err(_) => return Ok(Self(None)),
        };
        let text =
            Text { lines: BufReader::new(file.clone()), line: Vec::with_capacity(2 * LINE_START) };
        Ok(Self(Some((file, Mutex::new(text)))))
    }

    /// Whether all the `len` bytes at `start` may be written. It fails unless all may be read.
    pub fn is_writable(&self, start: *mut u8, len: usize) -> Result<bool> {
        let range = start.addr() as u64..(start.addr() + len) as u64;
        let asked =
            self.0.as_ref().and_then(|(file, _)| walk(range.clone(), |at| query(file, at)).ok());
        let why = match asked.unwrap_or_else(|| self.without_queries(start, range)) {
            Some(rights) if rights != 0 => return Ok(rights & WRITABLE != 0),
            Some(_) => "not all may be read",
            None => "not all are mapped",
        };
        Err(error!(InvalidArgument, "cannot register {len} bytes at {start:p}: {why}"))
    }

    fn without_queries(&self, start: *mut u8, range: Range<u64>) -> Option<u64> {
        // SAFETY: it has no preconditions.
        let lead = start.addr() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (page, len) =
            (start.wrapping_sub(lead).cast(), lead + (range.end - range.start) as usize);
        // SAFETY: the advice changes no byte, and the kernel checks the range.
        let populates = || unsafe { madvise(page, len, Advice::LinuxPopulateWrite) }.is_ok();
        if range.is_empty() || (len <= SHORT && populates()) {
            return Some(WRITABLE);
        }
        let read = self.0.as_ref().and_then(|(_, text)| lock(text).rights(range).ok());
        // SAFETY: with this flag it only checks that the pages are mapped.
        let is_mapped = || unsafe { msync(page, len, MsyncFlags::ASYNC) } != Err(Errno::NOMEM);
        read.unwrap_or_else(|| is_mapped().then_some(WRITABLE))
    }
}

/// The rights that all of a range has, unless it has a gap. `find` is asked for rising addresses.
fn walk(
    Range { start: mut at, end }: Range<u64>,
    mut find: impl FnMut(u64) -> io::Result<Option<Mapping>>,
) -> io::Result<Option<u64>> {
    let mut common = READABLE | WRITABLE;
    while at < end {
        let Some((next, rights)) = find(at)? else { return Ok(None) };
        // What a CPU may write it may read.
        (at, common) =
            (next, common & if rights & WRITABLE != 0 { READABLE | WRITABLE } else { rights });
    }
    Ok(Some(common))
}

fn query(maps: &File, address: u64) -> io::Result<Option<Mapping>> {
    let mut query = Query { size: size_of::<Query>() as u64, address, ..Query::default() };
    // SAFETY: the request takes this structure, which names no buffer.
    match unsafe { ioctl(maps, Updater::<QUERY, _>::new(&mut query)) } {
        Ok(()) => Ok(Some((query.end, query.rights))),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

impl Text {
    fn rights(&mut self, range: Range<u64>) -> io::Result<Option<u64>> {
        self.lines.rewind()?;
        walk(range, |at| self.find(at))
    }

    /// Reads on to the mapping at `address`.
    fn find(&mut self, address: u64) -> io::Result<Option<Mapping>> {
        loop {
            self.line.clear();
            if (&mut self.lines).take(LINE_START as u64).read_until(b'\n', &mut self.line)? == 0 {
                return Ok(None);
            } else if !self.line.ends_with(b"\n") {
                self.lines.skip_until(b'\n')?;
            }
            let (start, mapping) = parse(&self.line).ok_or(io::ErrorKind::InvalidData)?;
            if address < mapping.0 {
                return Ok((start <= address).then_some(mapping));
            }
        }
    }
}

/// The start of a line such as `7f10-7f20 rw-p ...`, and the rest of its mapping.
fn parse(line: &[u8]) -> Option<(u64, Mapping)> {
    let mut fields = line.split(|byte| b"- ".contains(byte));
    let mut number = || u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    let (start, end, letters) = (number()?, number()?, line.split(|&byte| byte == b' ').nth(1)?);
    let has = |letter, right| if letters.contains(&letter) { right } else { 0 };
    Some((start, (end, has(b'r', READABLE) | has(b'w', WRITABLE))))
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    use super::*;

    #[test]
    fn old_and_new_kernels_find_the_rights_that_all_of_a_range_has() {
        const PART: usize = 128 << 10;
        let (none, read, both) = (
            MprotectFlags::empty(),
            MprotectFlags::READ,
            MprotectFlags::READ | MprotectFlags::WRITE,
        );
        // SAFETY: the pages are new, and nothing reads or writes them.
        let start = unsafe {
            let start = mmap_anonymous(
                std::ptr::null_mut(),
                6 * PART,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
            .unwrap();
            for (index, rights) in [both, both, both, read, both, none].into_iter().enumerate() {
                mprotect(start.byte_add(index * PART), PART, rights).unwrap();
            }
            start.cast::<u8>()
        };
        let map = MemoryMap::open().unwrap();
        for (at, len, wanted) in [
            (start.wrapping_add(5), 9, Ok(true)),
            (start, 3 * PART, Ok(true)),
            (start.wrapping_add(3 * PART - 1), 2, Ok(false)),
            (start, 5 * PART, Ok(false)),
            (start.wrapping_add(5 * PART), 0, Ok(true)),
            (start.wrapping_add(1), 5 * PART, Err("not all may be read")),
            (std::ptr::without_provenance_mut(8), 8, Err("not all are mapped")),
        ] {
            let old = map.without_queries(at, at.addr() as u64..(at.addr() + len) as u64);
            let old = old.filter(|&rights| rights != 0).map(|rights| rights & WRITABLE != 0);
            assert_eq!(old, wanted.ok(), "{len} bytes at {at:p}");
            match (map.is_writable(at, len), wanted) {
                (Err(error), Err(why)) => assert!(error.to_string().ends_with(why), "{error}"),
                (found, _) => assert_eq!(found.ok(), wanted.ok(), "{len} bytes at {at:p}"),
            }
        }
    }
}
