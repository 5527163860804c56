rules:
  - {id: after-the-web, tools: [send_email], when: "'fetch_page' in history", effect: ask}
