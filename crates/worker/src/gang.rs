//! What one rank of a job with `nodes` needs to find the others.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use socket2::{Domain, Socket, Type};
use stoker_common::joined;
use stoker_common::protocol::{Assignment, RANK_VARIABLES};
use ureq::http::Uri;

/// This node's address, with a port that nothing else is given while this lasts.
pub(crate) struct Rendezvous {
    pub(crate) address: SocketAddr,
    _reservation: Socket,
}

impl Rendezvous {
    /// The address is the one that the dispatcher at `url` is reached from. Nothing is sent.
    pub(crate) fn reserve(url: &str) -> io::Result<Self> {
        let url: Uri = url.parse().map_err(io::Error::other)?;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let mut targets: Vec<_> =
            (host, url.port_u16().unwrap_or(443)).to_socket_addrs()?.collect();
        targets.sort_by_key(SocketAddr::is_ipv6);
        let any = |like: &SocketAddr| match like {
            SocketAddr::V4(_) => SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)),
        };
        let source = |target: &SocketAddr| {
            let socket = UdpSocket::bind(any(target))?;
            socket.connect(target).and_then(|()| socket.local_addr())
        };
        let own = targets.iter().map(source).reduce(Result::or);
        let own = own.unwrap_or(Err(io::ErrorKind::AddrNotAvailable.into()))?;
        // It never listens, so the job's own server can bind the port too, as all of them ask to.
        let socket = Socket::new(Domain::for_address(own), Type::STREAM, None)?;
        socket.bind(&any(&own).into())?;
        socket.set_reuse_address(true)?;
        let port = socket.local_addr()?.as_socket().map_or(0, |it| it.port());
        Ok(Self { address: SocketAddr::new(own.ip(), port), _reservation: socket })
    }
}

/// What launchers read. The job's own `env` comes after these.
pub(crate) fn variables(assignment: &Assignment, rank: u32) -> BTreeMap<String, String> {
    let Assignment { addresses, gpus, .. } = assignment;
    let Some((first, own)) = addresses.first().zip(addresses.get(rank as usize)) else {
        return BTreeMap::new();
    };
    let (count, rank) = (addresses.len().to_string(), rank.to_string());
    let all = joined(addresses.iter().map(SocketAddr::ip), ",");
    let mut variables = vec![
        ("MASTER_ADDR", first.ip().to_string()),
        ("MASTER_PORT", first.port().to_string()),
        ("NODE_RANK", rank.clone()),
        ("PET_MASTER_ADDR", first.ip().to_string()),
        ("PET_MASTER_PORT", first.port().to_string()),
        ("PET_NODE_RANK", rank.clone()),
        ("PET_NNODES", count.clone()),
        ("PET_NPROC_PER_NODE", gpus.max(&1).to_string()),
        ("PET_LOCAL_ADDR", own.ip().to_string()),
        ("JAX_COORDINATOR_ADDRESS", first.to_string()),
    ];
    variables.extend(RANK_VARIABLES.into_iter().zip([count, rank, all]));
    // Otherwise accelerate has each process train by itself.
    variables.extend((*gpus == 0).then(|| ("ACCELERATE_USE_CPU", "true".to_owned())));
    // Otherwise they go by the host's name, which often stands for a loopback address. One that the
    // image or the pool has set knows the network better.
    if let Some(name) = interface_of(own.ip()) {
        let choices = [("NCCL_SOCKET_IFNAME", format!("={name}")), ("GLOO_SOCKET_IFNAME", name)];
        variables.extend(choices.into_iter().filter(|it| std::env::var_os(it.0).is_none()));
    }
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

fn interface_of(address: IpAddr) -> Option<String> {
    if_addrs::get_if_addrs().ok()?.into_iter().find(|it| it.ip() == address).map(|it| it.name)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn the_port_is_kept_from_others_and_a_server_can_still_listen_on_it() {
        let Rendezvous { address, _reservation } =
            Rendezvous::reserve("http://localhost:1").unwrap();
        let other = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        assert_eq!(other.bind(&address.into()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        assert_eq!(
            TcpListener::bind(address).unwrap().local_addr().unwrap().ip(),
            Ipv4Addr::LOCALHOST
        );
    }
}
