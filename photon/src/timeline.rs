//! `PHOTON_TRACE`: a rank's posts, waits and events, as a file in the Trace Event Format that Perfetto opens.
//!
//! Each write ends with the closing brackets, which the next overwrites, so the file is whole at any time.
//! It holds only numbers and names of Photon's own, so nothing in it needs escapes.

use std::fmt::Write;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use photon_core::host::Mark;
use photon_core::{Result, error};
use photon_sys::lock;
use rustix::process::{Resource, getrlimit};

use crate::blocked::Call;

/// What is kept before it is written, and what one more entry and the end may add to that.
const BUFFER: usize = 64 << 10;
const SLACK: usize = 1 << 10;
const LONGEST_FILE: u64 = 1 << 30;
const END: &str = "\n]}\n";

/// The time of day, in nanoseconds. Rank 0's at init is the start of all timelines.
pub fn time_of_day() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

pub struct Timeline {
    rank: usize,
    /// The nanoseconds from the job's start to that of this rank's clock.
    offset: u64,
    output: Mutex<Output>,
}

struct Output {
    /// Absent once no more can be written.
    file: Option<File>,
    text: String,
    /// Where the last entry in the file ends, and where it may.
    end: u64,
    limit: u64,
}

/// Microseconds, from nanoseconds.
struct Micros(u64);

impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

impl Timeline {
    /// Begins the file of a rank whose clock starts now, in a job that began at that [`time_of_day`].
    pub fn create(folder: &Path, job: u64, rank: usize, began: u64) -> Result<Self> {
        let (offset, path) = (
            time_of_day().saturating_sub(began),
            folder.join(format!("photon-{:08x}-rank{rank}.json", job as u32)),
        );
        let failed =
            |cause| error!(Setting, "cannot write {} for PHOTON_TRACE: {cause}", path.display());
        // A write beyond this limit would be a fatal signal.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(LONGEST_FILE);
        let limit = limit
            .checked_sub(SLACK as u64)
            .ok_or_else(|| failed(rustix::io::Errno::FBIG.into()))?;
        let file =
            std::fs::create_dir_all(folder).and_then(|()| File::create(&path)).map_err(failed)?;
        let mut text = String::with_capacity(BUFFER + SLACK);
        let _ = write!(
            text,
            "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n\
             {{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":{},\"args\":{{\"name\":\"rank {rank}\"}}}}",
            rank + 1
        );
        let mut output = Output { file: Some(file), text, end: 0, limit };
        output.write().map_err(failed)?;
        Ok(Self { rank, offset, output: Mutex::new(output) })
    }

    /// Adds a post, which ends `now`, or an event.
    pub fn mark(&self, mark: Mark, now: Duration) {
        let Mark { name, start, endpoint, peer, bytes, ids: [local, remote], refused } = mark;
        let [endpoint, peer, bytes] =
            [Some(endpoint), peer, bytes].map(|value| value.map(|it| it as u64));
        let facts = [
            ("endpoint", endpoint),
            ("peer", peer),
            ("bytes", bytes),
            ("local id", local),
            ("remote id", remote),
            ("refused", refused.then_some(1)),
        ];
        match start {
            Some(start) => self.add(
                format_args!(
                    r#""name":"{name}","cat":"post","ph":"X","dur":{}"#,
                    Micros((now - start).as_nanos() as u64)
                ),
                start,
                &facts,
            ),
            None => self.add(
                format_args!(r#""name":"{name}","cat":"event","ph":"i","s":"t""#),
                now,
                &facts,
            ),
        }
    }

    pub fn begin_wait(&self, Call { name, endpoint, peer }: Call, since: Duration) {
        let facts = [("endpoint", endpoint), ("peer", peer)]
            .map(|(name, value)| (name, value.map(|it| it as u64)));
        self.add(format_args!(r#""name":"{name}","cat":"wait","ph":"B""#), since, &facts);
    }

    pub fn end_wait(&self, now: Duration) {
        self.add(format_args!(r#""cat":"wait","ph":"E""#), now, &[]);
    }

    fn add(&self, kind: std::fmt::Arguments<'_>, time: Duration, facts: &[(&str, Option<u64>)]) {
        let (thread, time) =
            (rustix::thread::gettid(), Micros(self.offset + time.as_nanos() as u64));
        let mut output = lock(&self.output);
        if output.file.is_none() {
            return;
        }
        // Perfetto keeps process 0 for the kernel.
        let head =
            format_args!(r#""ts":{time},"pid":{},"tid":{thread}"#, self.rank + 1).to_string();
        if output.end + (output.text.len() as u64) >= output.limit {
            let _ = write!(
                output.text,
                ",\n{{\"name\":\"the timeline is full\",\"ph\":\"i\",\"s\":\"p\",{head}}}"
            );
            output.save();
            return output.file = None;
        }
        let _ = write!(output.text, ",\n{{{kind},{head},\"args\":{{");
        for (place, (name, value)) in
            facts.iter().filter_map(|&(name, value)| Some((name, value?))).enumerate()
        {
            let _ = write!(output.text, "{}\"{name}\":{value}", if place == 0 { "" } else { "," });
        }
        output.text += "}}";
        if output.text.len() >= BUFFER {
            output.save();
        }
    }

    /// Writes what has been kept.
    pub fn save(&self) {
        lock(&self.output).save();
    }
}

impl Output {
    fn write(&mut self) -> std::io::Result<()> {
        let Some(file) = self.file.as_ref().filter(|_| !self.text.is_empty()) else {
            return Ok(());
        };
        let len = self.text.len() as u64;
        self.text += END;
        file.write_all_at(self.text.as_bytes(), self.end)?;
        self.end += len;
        self.text.clear();
        Ok(())
    }

    fn save(&mut self) {
        if let Err(error) = self.write()
            && let Some(file) = self.file.take()
        {
            // The earlier end had its room already.
            let _ = file
                .write_all_at(END.as_bytes(), self.end)
                .and_then(|()| file.set_len(self.end + END.len() as u64));
            tracing::warn!("the timeline of PHOTON_TRACE ends here: {error}");
        }
    }
}
