//! Moving the program's variables into a file, which its neighbours can map.
//!
//! The pages are copied to the file, and the file is mapped over them. A write between those two steps would
//! be lost. So this is done when the library is loaded, before MPI or the program has started a thread, and not
//! at all while there is a second one. A fork gives the child a private copy again.

use std::cell::Cell;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Once;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};
use rustix::fs::{self, MemfdFlags, Mode, OFlags, SeekFrom};
use rustix::io::{self, Errno, Result};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::image::Image;
use crate::watcher::without_signals;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// How a neighbour finds the file. It is all zero if there is none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    process: u32,
    descriptor: RawFd,
    /// The device and the inode, which no other file has.
    identity: [u64; 2],
    len: usize,
}

pub struct Shared {
    pub address: Address,
    /// The whole pages of each range of variables, and their offset in the file.
    pieces: Vec<(Range<usize>, usize)>,
}

static SHARED: AtomicPtr<Shared> = AtomicPtr::new(null_mut());

thread_local! {
    /// The copy for the child that this thread is forking.
    static SNAPSHOT: Cell<Option<NonNull<c_void>>> = const { Cell::new(None) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = share;

/// The file, if the variables are in one.
pub fn shared() -> Option<&'static Shared> {
    // SAFETY: it is never freed.
    unsafe { SHARED.load(SeqCst).as_ref() }
}

/// Moves the variables, unless that is done or cannot be. Those that stay are reached through the endpoint.
pub extern "C" fn share() {
    let image = Image::find();
    let is_alone =
        || std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    // The C library's own `fork` writes its variables in the child before any handler runs.
    if shared().is_none() && !image.has_c_library && is_alone() {
        let _ = move_to_file(&image);
    }
}

fn page_size() -> usize {
    // SAFETY: it only reads.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn identity(file: BorrowedFd<'_>) -> Result<[u64; 2]> {
    fs::fstat(file).map(|status| [status.st_dev, status.st_ino])
}

fn move_to_file(image: &Image) -> Result<()> {
    let (page, mut len, mut pieces) = (page_size(), 0, Vec::new());
    for range in &image.variables {
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        pieces.push((pages.clone(), len));
        len += pages.len();
    }
    // Going over this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(Errno::FBIG);
    }
    let file =
        io::fcntl_dupfd_cloexec(fs::memfd_create("photon-statics", MemfdFlags::CLOEXEC)?, 3)?;
    fs::ftruncate(&file, len as u64)?;
    let page_map =
        fs::open(c"/proc/self/pagemap", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let address = Address {
        process: std::process::id(),
        descriptor: file.as_raw_fd(),
        identity: identity(file.as_fd())?,
        len,
    };
    let mut moved = Shared { address, pieces: Vec::with_capacity(pieces.len()) };
    let result = without_signals(|| {
        pieces.iter().zip(&image.initialised_ends).try_for_each(
            |((pages, offset), &initialised)| {
                // SAFETY: there is no other thread and no signal, and nothing here allocates.
                unsafe { move_pages(pages, initialised, (&file, *offset), &page_map) }?;
                moved.pieces.push((pages.clone(), *offset));
                Ok(())
            },
        )
    });
    if !moved.pieces.is_empty() {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: they make only system calls. Being early, they are the last before a fork and the first after it.
            _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
        });
        moved.address.descriptor = file.into_raw_fd();
        SHARED.store(Box::into_raw(Box::new(moved)), SeqCst);
    }
    result
}

/// Copies the pages that are below `initialised` or have been touched, and maps the file in their place.
///
/// # Safety
/// They are the program's variables, and nobody writes them meanwhile.
unsafe fn move_pages(
    pages: &Range<usize>,
    initialised: usize,
    (file, offset): (&OwnedFd, usize),
    page_map: &OwnedFd,
) -> Result<()> {
    /// The bits of an entry in the map that say that its page is in memory, or in swap.
    const TOUCHED: u64 = 3 << 62;
    let (page, mut entries) = (page_size(), [0u64; 512]);
    for first in pages.clone().step_by(page * entries.len()) {
        let count = ((pages.end - first) / page).min(entries.len());
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut entries[..count]);
        if io::pread(page_map, bytes, (first / page * 8) as u64)? != count * 8 {
            return Err(Errno::IO);
        }
        for (start, entry) in (first..).step_by(page).zip(&entries[..count]) {
            // SAFETY: the caller's.
            let bytes = unsafe { std::slice::from_raw_parts(start as *const u8, page) };
            let is_used = start < initialised || entry & TOUCHED != 0;
            if is_used && io::pwrite(file, bytes, (offset + start - pages.start) as u64)? != page {
                return Err(Errno::NOSPC);
            }
        }
    }
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: the file has the same bytes.
    unsafe { mm::mmap(pages.start as *mut _, pages.len(), WRITABLE, flags, file, offset as u64) }
        .map(drop)
}

impl Shared {
    /// The offset in the file of a variable's address.
    pub fn offset_of(&self, address: usize) -> Option<usize> {
        let (pages, offset) = self.pieces.iter().find(|(pages, _)| pages.contains(&address))?;
        Some(offset + address - pages.start)
    }

    /// The file, unless the program has closed its descriptor.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is only asked who it is, before any other use.
        let file = unsafe { BorrowedFd::borrow_raw(self.address.descriptor) };
        (identity(file) == Ok(self.address.identity)).then_some(file)
    }

    /// The first run of bytes from `offset` on that is no hole in the file.
    fn next_data(&self, offset: usize) -> Option<Range<usize>> {
        let Some(file) = self.file() else { return Some(offset..self.address.len) };
        let start = fs::seek(file, SeekFrom::Data(offset as u64)).ok()?;
        Some(
            start as usize
                ..fs::seek(file, SeekFrom::Hole(start))
                    .map_or(self.address.len, |end| end as usize),
        )
    }

    /// A private copy of the file, which leaves its holes untouched.
    fn snapshot(&self) -> Option<NonNull<c_void>> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address.
        let copy = NonNull::new(
            unsafe { mm::mmap_anonymous(null_mut(), self.address.len, WRITABLE, flags) }.ok()?,
        )?;
        for (pages, first) in &self.pieces {
            let (mut next, end) = (*first, first + pages.len());
            while let Some(data) = self.next_data(next).filter(|data| data.start < end) {
                next = data.end.min(end);
                let (from, to) = (pages.start + data.start - first, copy.addr().get() + data.start);
                // SAFETY: both runs are inside their mappings.
                unsafe { copy_words(from as *const u64, to as *mut u64, (next - data.start) / 8) };
            }
        }
        Some(copy)
    }
}

/// Copies without `memcpy`, in which AddressSanitizer would object to the gaps between variables.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub unsafe fn copy_words(from: *const u64, to: *mut u64, count: usize) {
    // SAFETY: the caller's.
    (0..count).for_each(|index| unsafe { to.add(index).write(from.add(index).read_volatile()) });
}

extern "C" fn before_fork() {
    SNAPSHOT.set(shared().and_then(Shared::snapshot));
}

extern "C" fn in_parent() {
    if let Some((shared, copy)) = shared().zip(SNAPSHOT.take()) {
        // SAFETY: the copy is this thread's.
        let _ = unsafe { mm::munmap(copy.as_ptr(), shared.address.len) };
    }
}

extern "C" fn in_child() {
    let Some(shared) = shared() else { return };
    let is_private = SNAPSHOT.take().is_some_and(|copy| {
        shared.pieces.iter().all(|(pages, offset)| {
            let (from, len) = (copy.as_ptr().wrapping_byte_add(*offset), pages.len());
            // SAFETY: the copy has the variables as they were at the fork, and there is no other thread.
            unsafe { mm::mremap_fixed(from, len, len, MremapFlags::MAYMOVE, pages.start as *mut _) }
                .is_ok()
        })
    });
    // SAFETY: these may be called after a fork, and the descriptor is the library's.
    unsafe {
        if !is_private {
            let line = "fork: there is no memory for the child's copy of the static variables\n";
            libc::write(2, line.as_ptr().cast(), line.len());
            libc::_exit(1);
        }
        shared.file().into_iter().for_each(|file| _ = libc::close(file.as_raw_fd()));
    }
    SHARED.store(null_mut(), SeqCst);
}

/// A neighbour's variables in this process.
pub struct Mapping {
    pub start: *mut u8,
    len: usize,
}

impl Mapping {
    /// It gives `None` if there is no file, or this process may not open it.
    pub fn open(address: &Address) -> Option<Self> {
        let path = format!("/proc/{}/fd/{}", address.process, address.descriptor);
        // In another namespace of processes, the path may name anything.
        fs::stat(&path).ok().filter(|status| [status.st_dev, status.st_ino] == address.identity)?;
        let file = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        // SAFETY: the kernel chooses the address.
        let start =
            unsafe { mm::mmap(null_mut(), address.len, WRITABLE, MapFlags::SHARED, &file, 0) }
                .ok()?;
        Some(Self { start: start.cast(), len: address.len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is what `open` mapped.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
