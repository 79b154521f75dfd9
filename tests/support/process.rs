//! Programs that a test starts on loopback, and that end with it.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub struct Process(pub Child);

impl Process {
    /// Starts `command`, and waits until it listens at `address`.
    pub fn listening(command: &mut Command, address: SocketAddr) -> Self {
        let spawned = command.stdout(Stdio::null()).spawn();
        let mut process =
            Self(spawned.unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program())));
        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            assert!(process.0.try_wait().unwrap().is_none(), "{command:?} ended");
            assert!(
                start.elapsed() < Duration::from_secs(20),
                "{command:?} does not listen"
            );
            std::thread::sleep(Duration::from_millis(5));
        }
        process
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// An address with no listener. It is below the range that the kernel hands out, and no two tests
/// of one process get the same.
pub fn free_address() -> SocketAddr {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let ports = std::iter::repeat_with(|| {
        10_000
            + (std::process::id() * 97 + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
                % 10_000
    });
    ports
        .filter_map(|port| {
            TcpListener::bind(("127.0.0.1", port as u16))
                .ok()?
                .local_addr()
                .ok()
        })
        .next()
        .unwrap()
}

/// Runs the calling test again in a child process, with `role` in the variable `CHILD`.
pub fn this_test_as(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current().name().unwrap().to_owned();
    command
        .args(["--exact", &test, "--include-ignored", "--nocapture"])
        .env("CHILD", role);
    command
}

/// Waits for something that real sockets make happen soon.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "timed out waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
